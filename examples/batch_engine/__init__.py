"""A small engine that generates text for a batch. PyTorch holds the arrays, and eaves does the arithmetic.

matrices.py, layers.py and model.py are the network; step.py runs it on one batch and chooses tokens; and
scheduler.py decides what each batch holds. Every operation is batch invariant, so no result depends on that.
"""

from batch_engine.matrices import FORMATS
from batch_engine.model import Model
from batch_engine.scheduler import Engine, Text
from batch_engine.step import Sampling

__all__ = ["FORMATS", "Engine", "Model", "Sampling", "Text"]
