"""Reads a Hugging Face model's folder as transformers does, or refuses it, naming the file or field."""

from model_folder.architectures import layer_types, layer_windows
from model_folder.config import read_config
from model_folder.files import find
from model_folder.generation import Rules, read_rules
from model_folder.tokenizer import read_tokenizer, stream_text
from model_folder.weights import Matrix, Weights, read_weights

__all__ = [
    "Matrix",
    "Rules",
    "Weights",
    "find",
    "layer_types",
    "layer_windows",
    "read_config",
    "read_rules",
    "read_tokenizer",
    "read_weights",
    "stream_text",
]
