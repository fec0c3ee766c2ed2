"""What a stock `forward` gets as `self`: the model, with our loss function and a head that defers its logits."""

import functools
import inspect
import weakref
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._models.head_layer import parts_of
from tilewright._models.head_logits import Deferred, HeadCall, deferred, real
from tilewright._models.head_loss import fused_loss
from tilewright._models.observers import origin
from tilewright._models.swapping import Forward, StandIn, with_globals
from tilewright._ops.cross_entropy import cross_entropy
from tilewright._ops.linear_cross_entropy.counted import Counted
from tilewright._runtime import scope
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import constant_when_compiled, transforms_active, version_of

_LOSSES = "transformers.loss.loss_utils"
NEXT_TOKEN, SAME_TOKEN = f"{_LOSSES}.ForCausalLMLoss", f"{_LOSSES}.ForMaskedLMLoss"


def stock_loss_of(model: Any) -> str:
    """`NEXT_TOKEN` or `SAME_TOKEN`; empty if the model's loss function is neither, or someone has changed it."""
    from transformers.loss import loss_utils

    kind = origin(model.loss_function)
    unchanged = origin(loss_utils.fixed_cross_entropy) == f"{_LOSSES}.fixed_cross_entropy"
    return kind if unchanged and kind in (NEXT_TOKEN, SAME_TOKEN) else ""


@constant_when_compiled
def mentions(forward: Any, name: str) -> bool:
    return name in _names(inspect.unwrap(forward))


def _names(function: Any) -> tuple[str, ...]:
    return function.__code__.co_names if inspect.isfunction(function) else ()


class Targets(NamedTuple):
    """What transformers' losses are told of their targets."""

    labels: Tensor
    shift_labels: Tensor | None
    ignore_index: int

    def shifted(self) -> Tensor:
        if self.shift_labels is not None:
            return self.shift_labels
        return F.pad(self.labels[..., 1:], (0, 1), value=self.ignore_index)


class Expected:
    """Made before the layers are launched, so that the loss need not wait for them to learn how many tokens count."""

    def __init__(self, labels: Tensor, options: dict[str, Any]) -> None:
        self.targets = Targets(labels, options.get("shift_labels"), options.get("ignore_index", -100))
        self.shifted = self.targets.shifted()
        self.counted = Counted(self.shifted.long() != self.targets.ignore_index)
        self._versions = _versions_of(self.targets)

    def holds_for(self, targets: Targets) -> bool:
        """Whether they are the expected ones, and were not changed in place."""
        ours = self.targets
        same = ours.labels is targets.labels and ours.shift_labels is targets.shift_labels
        unchanged = self._versions is not None and self._versions == _versions_of(ours)
        return same and unchanged and ours.ignore_index == targets.ignore_index


def _versions_of(targets: Targets) -> list[int] | None:
    """None if PyTorch does not count their changes."""
    tensors = [each for each in (targets.labels, targets.shift_labels) if each is not None]
    return None if any(each.is_inference() for each in tensors) else [version_of(each) for each in tensors]


class LossFunction:
    """A module's `loss_function` on our kernels, if it is transformers' own. `full`: also for computed logits."""

    def __init__(self, module: Any, expected: Expected | None, full: bool) -> None:
        self._module, self._expected, self._full = module, expected, full

    def __call__(self, *args: Any, **options: Any) -> Tensor:
        kind = stock_loss_of(self._module)
        loss = self._ours(kind, *args, **options) if kind and len(args) <= 5 else None
        return self._module.loss_function(*args, **options) if loss is None else loss

    def _ours(
        self,
        kind: str,
        /,
        logits: Any,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused: Any,
    ) -> Tensor | None:
        if logits.shape[-1] != vocab_size:
            return None
        targets = Targets(labels, shift_labels if kind == NEXT_TOKEN else labels, ignore_index)
        expected = self._expected if self._expected is not None and self._expected.holds_for(targets) else None
        target = (targets.shifted() if expected is None else expected.shifted).reshape(-1).to(logits.device)
        reduction = "mean" if num_items_in_batch is None else "sum"
        options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": reduction}
        loss = None
        if isinstance(logits, Deferred) and logits.call.is_open():
            call, counted = logits.call, None if expected is None else expected.counted
            loss = fused_loss(call.layer, call.recipes[logits.number], target, counted=counted, **options)
            call.has_loss = True
        if loss is None and self._full:
            loss = cross_entropy(real(logits, "takes their loss").reshape(-1, vocab_size), target, **options)
        if loss is not None and loss.dtype is torch.float64:  # stock rounds those logits to float32
            loss = loss.float()
        if loss is None or (count := num_items_in_batch) is None:
            return loss
        count = count.to(loss.device) if isinstance(count, Tensor) else count
        return loss / (count + (count == 0))  # with no label at all the loss is 0, as our mean over nothing is


class _Self(StandIn):
    """What is set on it is set on the module, and a call of it goes to `run`."""

    _stand_in_runs: Any

    def __init__(self, module: Any, run: Any, /, **replacements: Any) -> None:
        object.__setattr__(self, "_module", module)
        object.__setattr__(self, "_replacements", replacements)
        object.__setattr__(self, "_stand_in_runs", run)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, real(value, f"stores them as {name}"))

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self._stand_in_runs(*args, **options)


class _Instance(_Self):
    """`super()`, `isinstance` and transformers' registries take it for the module. The compiler cannot follow that."""

    def __hash__(self) -> int:
        return hash(self._module)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._module

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._module)


@constant_when_compiled
def needs_an_instance(forward: Any) -> bool:
    return _needs_an_instance(forward)


@functools.lru_cache(256)
def _needs_an_instance(forward: Any) -> bool:
    innermost = inspect.unwrap(forward, stop=lambda each: "_CAN_RECORD_REGISTRY" in _names(each))
    return hasattr(innermost, "__wrapped__") or mentions(forward, "super") or mentions(forward, "__class__")


def _stand_in(module: Any, run: Any, asks_classes: bool, /, **replacements: Any) -> Any:
    if not asks_classes:
        return _Self(module, run, **replacements)
    return module if torch.compiler.is_compiling() else _Instance(module, run, **replacements)


class _CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """The compiler has a rule of its own for that very class, which takes only tensors."""


def for_the_compiler(forward: Forward) -> Forward:
    named = getattr(inspect.unwrap(forward), "__globals__", {}).get("CrossEntropyLoss") is torch.nn.CrossEntropyLoss
    return (
        with_globals(forward, CrossEntropyLoss=_CrossEntropyLoss)
        if named and mentions(forward, "CrossEntropyLoss")
        else forward
    )


class Deferral:
    """Of one call of a model. `traced`: no code that takes only tensors will get the logits, or keep them."""

    def __init__(self, expected: Expected | None, full: bool, traced: bool, asks_classes: bool) -> None:
        self._expected, self._full, self._traced, self._asks_classes = expected, full, traced, asks_classes
        self._grad_enabled = torch.is_grad_enabled()
        self._calls: list[weakref.ref[HeadCall]] = []

    def stand_in(self, module: Any, forward: Any, path: list[str]) -> Any:
        """`module`, whose head at `path` defers its logits."""
        child = getattr(module, path[0])

        def run(*args: Any, **options: Any) -> Any:
            if len(path) == 1:
                return self._call_head(child, args, options)
            written = getattr(type(child), "_tilewright_base", type(child)).forward
            return written(self.stand_in(child, written, path[1:]), *args, **options)

        ours = {path[0]: _stand_in(child, run, self._asks_classes)}
        ours["loss_function"] = LossFunction(module, self._expected, self._full)
        return _stand_in(module, module, self._asks_classes or needs_an_instance(forward), **ours)

    def _call_head(self, head: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        parts, plain = parts_of(head), len(args) == 1 and not options and type(args[0]) in PLAIN_TYPES
        if parts is None or not plain or (not self._traced and transforms_active()):
            return head(*args, **options)
        if torch.is_grad_enabled() != self._grad_enabled:  # a reentrant checkpoint gives the result a gradient later
            scope.note("the full logits were computed, since the model's forward calls its head in another grad mode")
            return head(*args, **options)
        # Where a graph breaks before the loss, this is among its results, and beside packed weights none may be a view.
        hidden = args[0].clone() if torch.compiler.is_compiling() else args[0]
        call = HeadCall(head, hidden, parts.layer.weight.shape[0])
        if not self._traced:
            self._calls.append(weakref.ref(call))
        return deferred(call)

    def compute_those_kept(self) -> None:
        """Logits that outlive the call, while the weights are still those that they come from."""
        for reference in self._calls:
            if (call := reference()) is not None:
                call.value(0, "keeps them")


def keeping_logits(module: Any, forward: Any, path: list[str], loss: LossFunction | None, asks_classes: bool) -> Any:
    """`module` with `loss` as its loss function. A patched language model inside it does not skip its logits."""
    child: Any = getattr(module, path[0], None)
    ours = {} if loss is None else {"loss_function": loss}

    def run(*args: Any, **options: Any) -> Any:
        has_labels = options.get("labels") is not None or options.get("shift_labels") is not None
        return child(*args, **options | {"skip_logits": False} if has_labels else options)

    if len(path) > 1 and "skip_logits" in getattr(getattr(child, "_tilewright_role", None), "keywords", ()):
        asks_classes = asks_classes and not torch.compiler.is_compiling()  # or the compiler would get no stand-in
        ours[path[0]] = _stand_in(child, run, asks_classes)
    return _stand_in(module, module, asks_classes or needs_an_instance(forward), **ours) if ours else module
