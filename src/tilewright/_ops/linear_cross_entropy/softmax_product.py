"""Which linear losses take their softmax inside the head's product, and what `sweep` then calls."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.cross_entropy import Formula, take_rows
from tilewright._ops.linear_cross_entropy.chunks import Head, Logits
from tilewright._runtime.layout import dense
from tilewright._runtime.primitive import NO_KERNELS
from tilewright._runtime.targets import target_of

SMALLEST_HEAD = 2**24  # weights. Below that, a pass over the logits takes less time than the further launches


def suits(head: Head, target: Tensor, class_weight: Tensor | None, formula: Formula) -> bool:
    """It rests on neither the tokens nor a layout, so that a backward and any other batch choose alike."""
    if head.input.is_cpu or head.dtype is not torch.bfloat16 or target.is_floating_point():
        return False
    classes, hidden = head.weight.shape
    plain = (
        head.bias is head.low is class_weight is None and formula.smoothing == formula.z_loss == formula.softcap == 0
    )
    sized = classes % 8 == hidden % 8 == 0 and classes * hidden >= SMALLEST_HEAD and max(classes, hidden) < 2**30
    return plain and sized and target_of(head.input).hopper_kernels


def serves(kernels: Any, head: Head, target: Tensor, class_weight: Tensor | None, formula: Formula) -> bool:
    return kernels is not NO_KERNELS and suits(head, target, class_weight, formula)


def _operands(source: Logits, chunk: slice, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    source.rows, source.weight = dense(source.rows), dense(source.weight)
    return source.rows[chunk], source.weight, indices[chunk]


@dataclass
class Forward:
    indices: Any
    formula: Formula
    statistics: Tensor
    losses: Tensor
    entropy: Tensor | None
    metrics: Tensor | None
    differentiates: bool

    def __call__(self, source: Logits, chunk: slice) -> Tensor | None:
        from tilewright._ops.linear_cross_entropy import gpu_softmax

        results = self.statistics[chunk], self.losses[chunk]
        logged = take_rows(self.entropy, chunk), take_rows(self.metrics, chunk)
        out = source.room(chunk) if self.differentiates else None
        return gpu_softmax.forward(*_operands(source, chunk, self.indices), self.formula, *results, *logged, out)


@dataclass
class Backward:
    indices: Any
    formula: Formula
    statistics: Tensor
    dlosses: Tensor
    entropy: Tensor | None
    dentropy: Tensor | None

    def __call__(self, source: Logits, chunk: slice) -> None:
        from tilewright._ops.linear_cross_entropy import gpu_softmax

        of_losses = self.statistics[chunk], self.dlosses[chunk]
        of_entropy = take_rows(self.entropy, chunk), take_rows(self.dentropy, chunk)
        gpu_softmax.backward(
            *_operands(source, chunk, self.indices), self.formula, *of_losses, *of_entropy, source.room(chunk)
        )
