"""Finds the replacements that fit a model, and installs or removes them."""

from torch import nn

from eaves.transformers._gate import Gate
from eaves.transformers._linear import Linear
from eaves.transformers._loss import Loss
from eaves.transformers._norm import Norm
from eaves.transformers._replacement import Replacement, replacement_of
from eaves.transformers._rope import Angles, Rope
from eaves.transformers._trial import isolated

KINDS: dict[str, type[Replacement]] = {"norm": Norm, "gate": Gate, "rope": Rope, "loss": Loss, "linear": Linear}


def patch(model: nn.Module, *, fused_loss: bool = True) -> dict[str, int]:
    """Replaces a model's norms, gates, rotary embedding, loss and `Linear`s in place, and counts each kind.

    Each replacement is first tried against the code that it would replace, and what disagrees is left alone.
    With `fused_loss`, a call with labels in training mode never holds all the logits, and gives None for them.
    """
    require_module("patch", model)
    with isolated():
        found = [replacement for module in model.modules() if (replacement := replacement_for(module))]
    if not any(isinstance(replacement, Angles) for replacement in found):
        found = [replacement for replacement in found if not isinstance(replacement, Rope)]
    counts = {name: sum(isinstance(replacement, kind) for replacement in found) for name, kind in KINDS.items()}
    if not any(counts.values()):
        raise ValueError(
            f"patch: model must have a part that eaves can replace, got a {type(model).__name__} with none"
        )
    for replacement in found:
        if isinstance(replacement, Loss):
            replacement.fuses = fused_loss
        if counts["rope"] or not isinstance(replacement, Angles):
            replacement.install()
    return counts


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that was never patched stays as it is."""
    require_module("unpatch", model)
    for module in model.modules():
        if replacement := replacement_of(module):
            replacement.remove()


def require_module(operation: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation}: model must be a torch.nn.Module, got {type(model).__name__}")


def replacement_for(module: nn.Module) -> Replacement | None:
    if "forward" in vars(module):  # one that is not ours could do anything
        return replacement_of(module)
    kinds: list[type[Replacement]] = [*KINDS.values(), Angles]
    return next((found for kind in kinds if (found := kind.attempt(module))), None)
