"""Sample inputs and benchmarks for cross-entropy."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.cross_entropy import reference
from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Arguments, Benchmark, Case, Inputs, Peer, Suite, call


def targets(make: Inputs, classes: int, *shape: int) -> Tensor:
    """Class indices, every fifth one ignored."""
    target = make.randint(classes, *shape)
    target.view(-1)[1::5] = -100
    return target


def _indexed(rows: int, classes: int, *, weighted: bool = False, **options: Any) -> Callable[[Inputs], Arguments]:
    def arguments(make: Inputs) -> Arguments:
        weight = make.rand(classes, grad=False) if weighted else None
        return call(make.randn(rows, classes, scale=3.0), targets(make, classes, rows), weight, **options)

    return arguments


def _probabilities(make: Inputs) -> Arguments:
    target = make.tensor(make.noise(2, 21, 3).softmax(1))
    return call(make.randn(2, 21, 3), target, make.rand(21, grad=False), dim=1, label_smoothing=0.2)


def _masked(make: Inputs) -> Arguments:
    logits = make.noise(3, 5000) * 3 + 1000
    logits[:, :4500] = -torch.inf
    return call(make.tensor(logits), make.tensor([4500, 4999, 4700], dtype=torch.int32), reduction="none")


def _every_token(rows: int, classes: int) -> Callable[[Inputs], Arguments]:
    return lambda make: call(make.randn(rows, classes), make.randint(classes, rows))


def _eager(logits: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any) -> Tensor:
    if weight is None and not options and logits.shape[0]:
        return F.cross_entropy(logits, target).float()
    return reference.cross_entropy(logits, target, weight, **options)


def _liger() -> Callable[..., Any]:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    return LigerCrossEntropyLoss()


SUITES = {
    "cross_entropy": Suite(
        cases=[
            Case("tokens", _indexed(12, 200, reduction="mean")),
            Case("each token", _indexed(7, 5003, reduction="none"), FLOAT32),
            Case("weights and smoothing", _indexed(9, 37, weighted=True, label_smoothing=0.1), FLOAT32 + BFLOAT16),
            Case("z-loss and cap", _indexed(9, 2100, z_loss=0.01, softcap=4.0, reduction="sum"), FLOAT32 + FLOAT16),
            Case("probabilities", _probabilities, FLOAT32 + BFLOAT16),
            Case(
                "shifted",
                lambda make: call(make.randn(2, 6, 64)[:, :-1], targets(make, 64, 2, 6)[:, 1:], dim=-1),
                BFLOAT16,
            ),
            Case("one row", lambda make: call(make.randn(11), make.randint(11), z_loss=0.0), FLOAT32),
            Case("one class", _indexed(4, 1, z_loss=0.1), FLOAT32),
            Case("masked classes", _masked, FLOAT32),
            Case("empty batch", _indexed(0, 200), BFLOAT16),
            Case("large vocabulary", _indexed(40, 128256, reduction="sum"), FLOAT32 + BFLOAT16, "large"),
            Case("streamed", _indexed(300, 32000, reduction="sum"), BFLOAT16, "large"),
            Case("70000 rows", _indexed(70000, 10, reduction="mean"), FLOAT32, "large"),
            Case("over 2 GiB", _indexed(20000, 128256), BFLOAT16, "huge"),
        ],
        benchmarks=[
            Benchmark(
                "8192x128256 +bwd", "cuda", _every_token(8192, 128256), 6 * 8192 * 128256, backward=True, hot=True
            ),
            Benchmark("1024x49152 +bwd", "cpu", _every_token(1024, 49152), 6 * 1024 * 49152, backward=True, hot=True),
        ],
        eager=_eager,
        peers=[Peer("liger", _liger)],
    )
}
