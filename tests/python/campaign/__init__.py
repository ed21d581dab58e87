"""Random calls of every operation, and their check against reference.py, as tests/README.md describes."""

from campaign import decoder, linear, moves, softmax, training  # noqa: F401 (they fill CALLS)
from campaign.chance import CALLS, Chance
from campaign.check import check

__all__ = ["CALLS", "Chance", "check"]
