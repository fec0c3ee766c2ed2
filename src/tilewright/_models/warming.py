"""A kind of layer is rehearsed before it first trains on a GPU, so that its kernels and the head's compile at once.

No kernel of ours runs in a rehearsal, so its tensors hold garbage. So it runs on copies of the arguments, and only if
no hook, router or unknown code could see that. Any other layer compiles its kernels one by one.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from tilewright._models.attention import Attention, implementation_of
from tilewright._models.masks import Packing
from tilewright._models.mixer import CACHES, Mixer
from tilewright._models.mlp import GatedMLP
from tilewright._models.observers import forward_origin, unobserved
from tilewright._models.projections import reading_inside
from tilewright._models.rehearsal import compile_ahead
from tilewright._models.sdpa import is_stock_sdpa
from tilewright._models.swapping import Role, active_role
from tilewright._ops.linear_cross_entropy import head_loss
from tilewright._ops.linear_cross_entropy.counted import Counted
from tilewright._runtime import scope
from tilewright._runtime.primitive import runs_directly
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import children_of, submodule_of, transforms_active

NARROWEST = 512  # a toy's few calls would not repay it
_CONTAINERS = (torch.nn.ModuleDict, torch.nn.ParameterDict)
_STATELESS = (
    "transformers.activations.",
    *(f"torch.nn.modules.{file}." for file in ("activation", "conv", "dropout", "linear", "normalization")),
)

Body = Callable[[Any, Tensor, dict[str, Any]], Tensor]


class _Ahead(threading.local):
    head: Any = None


_ahead = _Ahead()
_warm: set[Hashable] = set()


def towards(head: Any) -> contextlib.AbstractContextManager[None]:
    """Around the layers of a call that will end in this head's fused loss."""
    return scope.setting(_ahead, "head", head)


def warm_up(layer: Any, role: Any, body: Body, x: Tensor, options: dict[str, Any]) -> None:
    """`body(layer, x, options)` is about to run on a GPU."""
    if not torch.is_grad_enabled() or x.shape[-1] < NARROWEST:
        return
    attention, mlp = (children_of(layer).get(name) for name in (role.attention, role.mlp))
    key: Any = type(layer), type(attention), getattr(attention, "is_sliding", None), x.shape[-1], x.dtype, x.device
    if key in _warm or torch.cuda.is_current_stream_capturing() or not runs_directly([x]) or transforms_active():
        return
    _warm.add(key)
    if _is_unseen(layer, attention, mlp):
        compile_ahead(lambda: _rehearse(layer, submodule_of(layer, role.norm), body, x, options), x.device)


def _is_unseen(layer: Any, attention: Any, mlp: Any) -> bool:
    """Hooks on the layer itself have run by now."""
    attends = active_role(attention, Attention) and _has_a_stock_function(attention)
    if not ((attends or active_role(attention, Mixer)) and active_role(mlp, GatedMLP)):
        return False
    called = [each for each in layer.modules() if each is not layer and not isinstance(each, _CONTAINERS)]
    return all(unobserved(each) and _keeps_no_state(each) for each in called)


def _has_a_stock_function(attention: Any) -> bool:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = implementation_of(attention)
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    return is_stock_sdpa(function) or (name == "eager" and function is None)


def _keeps_no_state(module: Any) -> bool:
    return bool(active_role(module, Role) or reading_inside(module)) or forward_origin(module).startswith(_STATELESS)


def _rehearse(layer: Any, norm: Any, body: Body, x: Tensor, options: dict[str, Any]) -> None:
    """Makes the launches of the layer and of the head, forward and backward. Its `norm` stands in for the last one."""
    with (
        contextlib.suppress(Exception),  # the real call reports what is wrong
        torch.random.fork_rng([x.device] if x.is_cuda else []),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),  # in place of a checkpoint's
        torch.autograd.set_multithreading_enabled(False),  # launches are held back on this thread alone
        torch.autograd.set_detect_anomaly(False),
    ):
        copies = {name: None if name in CACHES else _copy(value) for name, value in options.items()}
        x = x.detach().clone().requires_grad_()
        torch.autograd.grad(result := body(layer, x, copies), x, torch.zeros_like(result))
        weight: Any = getattr(_ahead.head, "weight", None)
        if type(weight) in PLAIN_TYPES:
            rows, target = norm(x).flatten(0, -2)[:2], x.new_zeros(2, dtype=torch.int64)
            torch.autograd.grad(head_loss(rows, weight, target, counted=Counted(None)), x)


def _copy(value: Any) -> Any:
    """So that nothing which is remembered of it reaches the real call."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) is Packing:
        return dataclasses.replace(value)
    if type(value) in (tuple, list):
        return type(value)(map(_copy, value))
    if type(value) is dict:
        return {key: _copy(each) for key, each in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"a {type(value).__name__} may have a state")
