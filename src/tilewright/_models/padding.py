"""What a caller has told us about the masked tokens of its calls: that it will not read them, or only for a loss."""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilewright._models.padding_wrappers import path_to, why_not_handed_on
from tilewright._models.recognition.backbones import CACHES
from tilewright._models.recognition.tokenwise import at
from tilewright._runtime import scope
from tilewright._runtime.torch_internals import (
    graph_task,
    next_sequence_number,
    own_forward_hooks,
    running_node,
    sequence_number,
)

_CHECKPOINT = "torch.distributed._composable.checkpoint_activation"


class Loss(NamedTuple):
    """All that will be computed from the hidden states of `model`'s backbone."""

    model: nn.Module
    shift_labels: Tensor
    ignore_index: int
    wants_cache: bool  # its caller asked for one, or gave one


@dataclass(eq=False)
class _Block:
    """One `dropping` block, with the sequence numbers of the autograd nodes made inside it."""

    model: weakref.ref[nn.Module]
    task: int
    first_node: int
    end_node: int = sys.maxsize


class _ThreadState(threading.local):
    loss: Loss | None = None
    blocks: tuple[_Block, ...] = ()


_this_thread = _ThreadState()
_recent: deque[_Block] = deque(maxlen=256)


@contextmanager
def dropping(model: nn.Module) -> Iterator[None]:
    """This thread's calls of `model` or its parts, and their recomputation, take `padding="auto"` as "drop"."""
    if torch.compiler.is_compiling():
        yield
        return
    block = _Block(weakref.ref(model), graph_task(), next_sequence_number())
    _recent.append(block)
    try:
        with scope.setting(_this_thread, "blocks", (*_this_thread.blocks, block)):
            yield
    finally:
        block.end_node = next_sequence_number()
        if block.end_node == block.first_node and block in _recent:
            _recent.remove(block)


@contextmanager
def for_loss(model: nn.Module, shift_labels: Tensor, ignore_index: int, arguments: dict[str, Any]) -> Iterator[None]:
    """Around the `forward` of a language model that returns no logits. `shift_labels` is what each token predicts."""
    if torch.compiler.is_compiling():
        yield
        return
    with scope.setting(_this_thread, "loss", Loss(model, shift_labels, ignore_index, wants_cache(arguments))):
        yield


def wants_cache(arguments: dict[str, Any]) -> bool:
    return bool(arguments.get("use_cache")) or any(arguments.get(name) is not None for name in CACHES)


def caches_by_default(model: Any, options: dict[str, Any]) -> bool:
    checkpoints = getattr(model, "gradient_checkpointing", False) and model.training and torch.is_grad_enabled()
    return options.get("use_cache") is None and getattr(model.config, "use_cache", False) and not checkpoints


def is_dropping(backbone: nn.Module) -> bool:
    task = graph_task()
    blocks = [block for block in _this_thread.blocks if block.task == task]
    if task != -1 and (node := running_node()) is not None:  # a checkpoint around the backbone is recomputing
        number = sequence_number(node)
        blocks += [block for block in tuple(_recent) if block.first_node <= number < block.end_node]
    return any((model := block.model()) is not None and backbone in model.modules() for block in blocks)


def loss_of(backbone: nn.Module) -> Loss | None:
    loss = _this_thread.loss
    if loss is None or (path := path_to(backbone, loss.model)) is None:
        return None
    # A checkpoint of the whole backbone would recompute it outside `for_loss`, on other tokens.
    hooks = [hook for depth in range(len(path)) for hook in own_forward_hooks(at(loss.model, path[: depth + 1]))]
    return None if any(getattr(hook, "__module__", "") == _CHECKPOINT for hook in hooks) else loss


def why_more_is_read(model: nn.Module, backbone: nn.Module) -> str:
    """Empty if the backbone's hidden states go to `model`'s own `forward` alone."""
    path = path_to(backbone, model) or ()
    whys = (why_not_handed_on(at(model, path[:depth]), path[depth]) for depth in range(1, len(path)))
    return next(filter(None, whys), "")
