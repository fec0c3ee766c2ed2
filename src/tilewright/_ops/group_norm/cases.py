"""Sample inputs and benchmarks for GroupNorm."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.group_norm import reference
from tilewright._ops.layer_norm.cases import affine, widened
from tilewright._testing.comparison import Comparison, Expected, rounded_once
from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Arguments, Benchmark, Case, Inputs, Peer, Suite, call


def _values(make: Inputs, shape: tuple[int, ...], last: bool, mean: float = 0.5, scale: float = 1.0) -> Tensor:
    noise = make.noise(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if last else make.noise(*shape)
    return noise.mul_(scale).add_(mean)


def _plain(
    *shape: int, groups: int, last: bool = False, mean: float = 0.5, scale: float = 1.0, **options: Any
) -> Callable[[Inputs], Arguments]:
    return lambda make: call(
        make.tensor(_values(make, shape, last, mean, scale)), groups, *affine(make, shape[1]), **options
    )


def _autocast(make: Inputs) -> Arguments:
    return call(make.randn(2, 12, 8, 8), 3, *affine(make, 12, dtype=torch.float32), out_dtype=torch.float32)


def _gradients(*shape: int, groups: int, last: bool = False, weighted: bool = True) -> Callable[[Inputs], Arguments]:
    def arguments(make: Inputs) -> Arguments:
        dy, x = make.randn(*shape), make.tensor(_values(make, shape, last))
        _, *statistics = reference.group_norm(x.detach().double(), groups, return_stats=True)
        mean, rstd = (make.tensor(values, dtype=torch.float32) for values in statistics)
        return call(dy, x, mean, rstd, make.randn(shape[1]) if weighted else None, groups)

    return arguments


def _eager(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    return_stats: bool = False,
    out_dtype: Any = None,
) -> Any:
    if return_stats or not x.numel():
        return reference.group_norm(x, num_groups, weight, bias, eps, activation=activation, return_stats=return_stats)
    wide, weight, bias = widened(x, weight, bias, out_dtype)
    y = torch.group_norm(wide, num_groups, weight, bias, eps)
    return (F.silu(y) if activation else y).to(out_dtype or x.dtype)


def _even_where_eager_cancels(result: Tensor, expected: Expected) -> Comparison:
    """With channels last, PyTorch's float32 variance can lose every digit, and twice its error would let zeros pass."""
    error, allowed = rounded_once(result, expected)
    capped = expected.case_dtype is torch.float32 and expected.largest > 1
    return Comparison(error, min(allowed, 0.02 * expected.largest) if capped else allowed)


def _liger() -> Callable[..., Any]:
    from liger_kernel.ops.group_norm import LigerGroupNormFunction

    def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, activation: str | None = None) -> Tensor:
        y = LigerGroupNormFunction.apply(x, weight, bias, x.shape[1], groups, 1e-5)
        return F.silu(y) if activation else y

    return group_norm


def _row(device: Any, *shape: int, groups: int, last: bool = False, silu: bool = False) -> Benchmark:
    name = "x".join(map(str, shape)) + " channels_last" * last + " silu" * silu + " +bwd"
    arguments = _plain(*shape, groups=groups, last=last, activation="silu" if silu else None)
    dtype = torch.float16 if device == "cuda" else torch.bfloat16
    return Benchmark(name, device, arguments, 10 * math.prod(shape), backward=True, dtype=dtype)


def _cpu_row(*shape: int, dtype: torch.dtype, last: bool = False, backward: bool = False) -> Benchmark:
    name = (
        f"{'x'.join(map(str, shape))}{' channels_last' * last} {str(dtype).removeprefix('torch.')}{' +bwd' * backward}"
    )
    size = (5 if backward else 2) * math.prod(shape) * dtype.itemsize
    return Benchmark(name, "cpu", _plain(*shape, groups=32, last=last), size, backward=backward, dtype=dtype)


_CANCELS: dict[str, Any] = {"mean": 100.0, "scale": 0.01}

SUITES = {
    "group_norm": Suite(
        cases=[
            Case("resnet", _plain(2, 12, 8, 8, groups=3, activation="silu"), FLOAT32 + BFLOAT16),
            Case("channels last", _plain(4, 32, 24, 24, groups=8, last=True), FLOAT32),
            Case("257 a group, channels last", _plain(2, 514, 2, 3, groups=2, last=True, activation="silu"), BFLOAT16),
            Case("channels last, odd", _plain(2, 39, 3, 7, 13, groups=3, last=True, activation="silu"), FLOAT32),
            Case("rank 4", _plain(2, 48, 32, 32, groups=16), FLOAT16),
            Case("rank 2", _plain(37, 48, groups=3, activation="silu"), FLOAT32),
            Case("one position", _plain(3, 48, 1, 1, groups=3, activation="silu", return_stats=True), FLOAT32),
            Case("2024 positions", _plain(2, 32, 2024, groups=8, return_stats=True), FLOAT32),
            Case("one group", _plain(2, 257, 7, groups=1), FLOAT32),
            Case("one channel a group", _plain(2, 3, 7, 7, groups=3), FLOAT32),
            Case("variance cancels", _plain(2, 8, 2024, groups=2, **_CANCELS), FLOAT32),
            Case("variance cancels, channels last", _plain(1, 32, 48, 48, groups=2, last=True, **_CANCELS), FLOAT32),
            Case("split group", _plain(1, 6, 24008, groups=2, **_CANCELS), FLOAT32),
            Case("no parameters", lambda make: call(make.randn(2, 12, 8, 8), 3), BFLOAT16),
            Case("float32 result", _autocast, FLOAT16),
            Case("strided", lambda make: call(make.randn(2, 2025, 8)[:, 1:].mT, 2, *make.randn(8, 2).T), FLOAT32),
            Case("empty batch", _plain(0, 8, 4, 4, groups=2), BFLOAT16),
            Case("no positions", _plain(2, 8, 0, groups=2, return_stats=True), FLOAT32),
            Case("8192 channels a group", _plain(2, 16384, 4, 4, groups=2), BFLOAT16, "large"),
            Case("8192 a group, channels last", _plain(2, 16384, 4, 4, groups=2, last=True), BFLOAT16, "large"),
            Case("8192 a group, rank 2", _plain(9, 16384, groups=2), BFLOAT16, "large"),
            Case("70000 samples", _plain(70000, 2, 7, 7, groups=2), FLOAT32, "large"),
            Case("streamed", _plain(1, 32, 512, 512, groups=8), FLOAT16, "large"),
            Case("streamed, channels last", _plain(1, 128, 256, 257, groups=32, last=True), FLOAT16, "large"),
            Case("over 2 GiB", _plain(72, 128, 512, 512, groups=32), FLOAT16, "huge"),
            Case("over 2 GiB, channels last", _plain(72, 128, 512, 512, groups=32, last=True), FLOAT16, "huge"),
        ],
        benchmarks=[
            _row("cuda", 32, 16, 8192, groups=8),
            _row("cuda", 8, 320, 64, 64, groups=32),
            _row("cuda", 8, 320, 64, 64, groups=32, last=True),
            _row("cuda", 8, 320, 64, 64, groups=32, last=True, silu=True),
            _row("cuda", 4, 128, 512, 512, groups=32),
            _row("cuda", 4, 128, 512, 512, groups=32, last=True),
            _row("cpu", 32, 16, 8192, groups=8),
            _row("cpu", 8, 320, 64, 64, groups=32, last=True, silu=True),
            _cpu_row(2, 320, 64, 64, dtype=torch.float32, last=True),
            _cpu_row(2, 320, 64, 64, dtype=torch.bfloat16, last=True),
            _cpu_row(32, 2048, 7, 7, dtype=torch.float32, backward=True),
        ],
        eager=_eager,
        compare=_even_where_eager_cancels,
        peers=[Peer("liger", _liger)],
    ),
    "group_norm_backward": Suite(
        cases=[
            Case("rank 3", _gradients(2, 8, 2024, groups=2), FLOAT32),
            Case("rank 2", _gradients(5, 192, groups=2, weighted=False), FLOAT16),
            Case("channels last", _gradients(2, 32, 6, 6, groups=8, last=True), FLOAT32),
            Case("empty batch", _gradients(0, 8, 4, groups=2), FLOAT32),
            Case("over 2 GiB", _gradients(72, 128, 512, 512, groups=32), FLOAT16, "huge"),
        ]
    ),
}
