"""Sample inputs and benchmarks for CTC."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.losses.samples import Sample
from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Benchmark, Case, Inputs, Suite, call


def _log_probs(make: Inputs, *shape: int) -> Tensor:
    return make.tensor(make.noise(*shape).log_softmax(-1))


def _batch(frames: int, samples: int, classes: int, labels: int, *, joined: bool = False, **options: Any) -> Sample:
    """Lengths fall from the full ones to about half. `joined` gives the targets end to end and lengths as lists."""

    def arguments(make: Inputs) -> Any:
        lengths: Any = [[most - most * n // (2 * samples) for n in range(samples)] for most in (frames, labels)]
        shape = (sum(lengths[1]),) if joined else (samples, labels)
        targets = make.randint(classes - 1, *shape) + (0 if "blank" in options else 1)
        if not joined:
            lengths = [make.tensor(values, dtype=torch.int32) for values in lengths]
            targets = make.tensor(targets, dtype=torch.int64)
        return call(_log_probs(make, frames, samples, classes), targets, *lengths, **options)

    return arguments


def _edges(**options: Any) -> Sample:
    """No labels; no frames; too few frames for the repeats; just enough."""

    def arguments(make: Inputs) -> Any:
        targets = make.tensor([[0, 0, 0], [0, 0, 0], [1, 1, 2], [1, 1, 2]], dtype=torch.int64)
        return call(_log_probs(make, 4, 5, 3).transpose(0, 1), targets, (5, 0, 3, 4), (0, 0, 3, 3), **options)

    return arguments


def _eager(log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, **options: Any) -> Tensor:
    return F.ctc_loss(log_probs.float(), targets, input_lengths, target_lengths, **options)


def _rows(frames: int, samples: int, classes: int, labels: int) -> list[Benchmark]:
    name, arguments = f"T{frames} N{samples} C{classes} S{labels} +bwd", _batch(frames, samples, classes, labels)
    devices: tuple[Any, ...] = ("cuda", "cpu")
    options: Any = {"backward": True, "dtype": torch.float32, "without": ("compile",)}  # it calls the same kernels
    return [Benchmark(name, device, arguments, **options) for device in devices]


SUITES = {
    "ctc_loss": Suite(
        cases=[
            Case("padded", _batch(11, 2, 5, 4), FLOAT32),
            Case("end to end", _batch(10, 3, 7, 3, joined=True, blank=6, reduction="none"), BFLOAT16),
            Case("unbatched", lambda make: call(_log_probs(make, 7, 150), make.randint(9, 3) + 1, (7,), (3,)), FLOAT16),
            Case("edges", _edges(reduction="none"), FLOAT32),
            Case("zero_infinity", _edges(zero_infinity=True, reduction="sum"), FLOAT32),
            Case("speech", _batch(300, 6, 29, 100, reduction="none"), FLOAT32, "large"),
            Case("long target", _batch(1500, 2, 300, 600), FLOAT32, "large"),
            Case("over 2 GiB", _batch(1000, 128, 20000, 100), BFLOAT16, "huge"),
        ],
        benchmarks=[*_rows(500, 32, 29, 150), *_rows(250, 32, 5000, 40)],
        eager=_eager,
    )
}
