"""Puts eaves' kernels into one model of Hugging Face's transformers."""

from eaves.transformers._patch import patch, unpatch

__all__ = ["patch", "unpatch"]
