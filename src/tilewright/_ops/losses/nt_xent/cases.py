"""Sample inputs and benchmarks for NT-Xent."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.losses.arguments import reduce, widen
from tilewright._ops.losses.samples import sample
from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Arguments, Benchmark, Case, Inputs, Suite, call


def _views(make: Inputs, rows: int, width: int) -> tuple[Tensor, ...]:
    return make.randn(rows, width), make.randint(max(rows // 2, 1), rows)


def _far_labels(make: Inputs) -> Arguments:
    """Labels that differ only beyond 32 bits, or beyond a float's digits."""
    labels = [2**40 * (i % 3) + i % 2 for i in range(13)]
    return call(make.randn(5, 13).T, make.tensor(labels, dtype=torch.int64), reduction="sum")


def _eager(embeddings: Tensor, labels: Tensor, temperature: float = 0.5, reduction: str = "mean") -> Tensor:
    unit, itself = F.normalize(embeddings), torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    log_probs = (widen(unit @ unit.T) / temperature).masked_fill(itself, -1e9).log_softmax(-1)
    same = (labels[:, None] == labels) & ~itself
    return reduce(-(log_probs * same).sum(-1) / same.sum(-1).clamp(min=1), reduction)


_SIMCLR = sample(_views, 4096, 128, temperature=0.1)

SUITES = {
    "nt_xent_loss": Suite(
        cases=[
            Case("pairs", sample(_views, 48, 16), FLOAT32),
            Case("cold", sample(_views, 48, 16, temperature=0.05, reduction="none"), BFLOAT16),
            Case("far labels", _far_labels, FLOAT16),
            Case("no rows", sample(_views, 0, 16), FLOAT32),
            Case("several tiles", sample(_views, 2064, 16, temperature=0.1), FLOAT32 + BFLOAT16, "large"),
            Case("over 2 GiB", sample(_views, 40000, 16), FLOAT32, "huge"),
        ],
        benchmarks=[
            Benchmark("4096x128 +bwd", "cuda", _SIMCLR, backward=True),
            Benchmark("4096x128 float32 +bwd", "cpu", _SIMCLR, backward=True, dtype=torch.float32),
        ],
        eager=_eager,
    )
}
