"""Layers for PyTorch that join eaves' kernels with its matrix product."""

from eaves._torch.linear_loss import linear_cross_entropy

__all__ = ["linear_cross_entropy"]
