"""What a caller has told us about the masked tokens of its calls: that it will not read them, or only for a loss."""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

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
def for_loss(model: nn.Module, shift_labels: Tensor, ignore_index: int) -> Iterator[None]:
    """Around the `forward` of a language model that returns no logits. `shift_labels` is what each token predicts."""
    if torch.compiler.is_compiling():
        yield
        return
    with scope.setting(_this_thread, "loss", Loss(model, shift_labels, ignore_index)):
        yield


def is_dropping(backbone: nn.Module) -> bool:
    task = graph_task()
    blocks = [block for block in _this_thread.blocks if block.task == task]
    if task != -1 and (node := running_node()) is not None:  # a checkpoint around the backbone is recomputing
        number = sequence_number(node)
        blocks += [block for block in tuple(_recent) if block.first_node <= number < block.end_node]
    return any((model := block.model()) is not None and backbone in model.modules() for block in blocks)


def loss_of(backbone: nn.Module) -> Loss | None:
    loss = _this_thread.loss
    if loss is None or backbone not in loss.model.children():
        return None
    # A checkpoint of the whole backbone would recompute it outside `for_loss`, on other tokens.
    return None if any(getattr(hook, "__module__", "") == _CHECKPOINT for hook in own_forward_hooks(backbone)) else loss
