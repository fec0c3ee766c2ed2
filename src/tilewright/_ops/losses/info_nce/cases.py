"""Sample inputs and benchmarks for InfoNCE."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.losses.samples import sample, timed
from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Arguments, Case, Inputs, Suite, call


def _unit_vectors(make: Inputs, batch: int, count: int, width: int) -> tuple[Tensor, ...]:
    shapes = (batch, width), (batch, width), (batch, count, width)
    return tuple(make.randn(*shape, scale=width**-0.5) for shape in shapes)


def _queue(make: Inputs) -> Arguments:
    query, positive, _ = _unit_vectors(make, 3, 0, 32)
    return call(query, positive, make.randn(1, 7, 32, scale=0.2, grad=False).expand(3, 7, 32), reduction="sum")


def _frozen_query(make: Inputs) -> Arguments:
    return call(make.randn(3, 32, scale=0.2, grad=False), make.randn(3, 32), make.randn(3, 7, 32))


def _eager(
    query: Tensor, positive: Tensor, negatives: Tensor, temperature: float = 0.1, reduction: str = "mean"
) -> Tensor:
    scores = torch.cat([(query * positive).sum(-1, keepdim=True), (negatives @ query[..., None])[..., 0]], 1)
    first = torch.zeros(len(scores), dtype=torch.int64, device=scores.device)
    return F.cross_entropy(scores.float() / temperature, first, reduction=reduction)


SUITES = {
    "info_nce_loss": Suite(
        cases=[
            Case("mean", sample(_unit_vectors, 4, 7, 32), FLOAT32),
            Case("two runs, odd width", sample(_unit_vectors, 2, 70, 259, temperature=0.5, reduction="none"), FLOAT32),
            Case("shared queue", _queue, FLOAT16),
            Case("frozen query", _frozen_query, BFLOAT16),
            Case("many runs", sample(_unit_vectors, 2, 9000, 40, temperature=0.02), FLOAT32, "large"),
            Case("wide", sample(_unit_vectors, 3, 100, 768), BFLOAT16, "large"),
            Case("streamed", sample(_unit_vectors, 65, 1024, 128), BFLOAT16, "large"),
            Case("over 2^31 elements", sample(_unit_vectors, 16400, 1024, 128), BFLOAT16, "huge"),
        ],
        benchmarks=timed(sample(_unit_vectors, 256, 1024, 128), 3, "256x1024x128"),
        eager=_eager,
    )
}
