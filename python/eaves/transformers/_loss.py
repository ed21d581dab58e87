"""The loss of a causal language model.

The model's own `forward` still runs, so its auxiliary losses and its outputs are its own. It runs on a view
of the model that has our `loss_function`, and in training a head that puts off its work.
"""

import functools
import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput

import eaves
from eaves.nn import linear_cross_entropy
from eaves.transformers._deferred import DeferredLogits, computed
from eaves.transformers._replacement import Replacement, autocast_type, can_skip, is_plain
from eaves.transformers._trial import agree, random


class Loss(Replacement):
    def __init__(self, module: Any, head_name: str | None) -> None:
        super().__init__(module)
        self.head_name, self.fuses = head_name, True
        self.labels_place = list(self.__signature__.parameters).index("labels")

    @classmethod
    def attempt(cls, module: Any) -> "Loss | None":
        if (
            not isinstance(module, PreTrainedModel)
            or "labels" not in inspect.signature(module.forward).parameters
        ):
            return None
        names = inspect.unwrap(type(module).forward).__code__.co_names
        if "loss_function" not in names or module.loss_function is not ForCausalLMLoss or not loss_agrees():
            return None
        head = module.get_output_embeddings()
        return cls(module, next((name for name, child in module.named_children() if child is head), None))

    def applies(self) -> bool:
        """No compiler can save the memory of the logits."""
        return torch.compiler.is_compiling() or super().applies()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        labels = args[self.labels_place] if len(args) > self.labels_place else kwargs.get("labels")
        if labels is None or model.loss_function is not ForCausalLMLoss:
            return self.stock(*args, **kwargs)
        view = ModelView(model, self.head_name if self.fuses and model.training else None)
        output = type(model).forward(view, *args, **kwargs)
        if isinstance(output, ModelOutput):
            return type(output)(**{name: view.returned(value) for name, value in output.items()})
        return (
            tuple(view.returned(value) for value in output)
            if isinstance(output, tuple)
            else view.returned(output)
        )


class ModelView:
    """What `forward` gets for `self`."""

    _model: Any = None  # torch.compile looks at the object before __init__ has run
    _head_name: str | None = None

    def __init__(self, model: nn.Module, head_name: str | None) -> None:
        object.__setattr__(self, "_model", model)
        object.__setattr__(self, "_head_name", head_name)
        object.__setattr__(self, "_fused", [])

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance and super()
        return type(self._model)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._model, name)
        return DeferringHead(found) if name == self._head_name and can_defer(found) else found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def loss_function(self, *args: Any, **kwargs: Any) -> Tensor:
        return causal_loss(self._fused, *args, **kwargs)

    def returned(self, value: Any) -> Any:
        return None if any(value is logits for logits in self._fused) else computed(value)


class DeferringHead:
    def __init__(self, head: nn.Linear) -> None:
        self.head = head

    def __call__(self, hidden: Tensor) -> Any:
        weight = self.head.weight
        alike = is_plain(hidden) and hidden.device == weight.device
        if alike and (hidden.dtype == weight.dtype or autocast_type(hidden.device.type) is not None):
            return DeferredLogits(self.head, hidden)
        return self.head(hidden)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)


def can_defer(head: Any) -> bool:
    return (
        type(head) is nn.Linear
        and can_skip(head)
        and is_plain(head.weight)
        and (head.bias is None or is_plain(head.bias))
    )


def causal_loss(
    fused: list[DeferredLogits],
    /,
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **kwargs: Any,
) -> Tensor:
    """transformers' ForCausalLMLoss. Logits that it never computes are added to `fused`."""
    targets = shift_labels
    if targets is None:
        targets = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    form = logits.scale_and_cap() if isinstance(logits, DeferredLogits) and logits.value is None else None
    if (
        form is not None
        and math.isfinite(form[0])
        and len(logits.head.weight) == vocab_size
        and targets.dtype == torch.int64
    ):
        fused.append(logits)
        (scale, softcap), hidden, weight, bias = form, logits.hidden, logits.head.weight, logits.head.bias
        if scale != 1:
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        targets = targets.to(hidden.device).reshape(-1)
        total = linear_cross_entropy(
            hidden.reshape(-1, hidden.shape[-1]),
            weight,
            targets,
            bias=bias,
            ignore_index=ignore_index,
            softcap=softcap,
            reduction="sum",
        )
    else:
        logits = computed(logits)
        if not is_plain(logits) or logits.shape[-1] != vocab_size or targets.dtype != torch.int64:
            return ForCausalLMLoss(
                logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
            )
        targets = targets.to(logits.device).reshape(-1)
        total = eaves.cross_entropy(logits.reshape(-1, vocab_size), targets, ignore_index=ignore_index).sum()
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    count = count.to(total.device) if isinstance(count, Tensor) else count
    return total.float() / (count + (count == 0))


def loss_agrees() -> bool:
    """Whether this release's loss is the one above, with every option that it names."""
    ours = functools.partial(causal_loss, [])
    if list(inspect.signature(ForCausalLMLoss).parameters) != list(inspect.signature(ours).parameters):
        return False
    labels = torch.tensor([[1, 5, -100, 2], [0, 3, 3, 6]])
    options: list[dict[str, Any]] = [
        {},
        {"num_items_in_batch": torch.tensor(11)},
        {"shift_labels": labels.flip(1).clamp(min=0), "ignore_index": 3},
    ]
    return all(
        agree(
            functools.partial(ForCausalLMLoss, **chosen),
            functools.partial(ours, **chosen),
            [random(2, 4, 7), labels, 7],
        )
        for chosen in options
    )
