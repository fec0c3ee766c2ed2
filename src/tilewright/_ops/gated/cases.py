"""Sample inputs and benchmarks for the gated activations."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Arguments, Benchmark, Case, Inputs, Peer, Suite, call


def _pair(*shape: int) -> Callable[[Inputs], Arguments]:
    return lambda make: call(make.randn(*shape, scale=2.0), make.randn(*shape))


def _packed(rows: int, half: int) -> Callable[[Inputs], Arguments]:
    return lambda make: call(make.randn(rows, 2 * half, scale=2.0))


def _eager(activation: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def gated(gate: Tensor, up: Tensor | None = None) -> Tensor:
        if up is None:
            gate, up = gate.split([gate.shape[-1] // 2] * 2, -1)
        return (activation(gate) * up).to(gate.dtype)

    return gated


def _liger_silu() -> Callable[..., Any]:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply


def _liger_gelu_tanh() -> Callable[..., Any]:
    from liger_kernel.ops.geglu import LigerGELUMulFunction

    return LigerGELUMulFunction.apply


def _rows(device: Any, rows: int, width: int, *, hot: bool = False) -> list[Benchmark]:
    size = rows * width * 2
    return [
        Benchmark(f"{rows}x{width}", device, _pair(rows, width), 3 * size, hot=hot),
        Benchmark(f"{rows}x{width} +bwd", device, _pair(rows, width), 8 * size, backward=True),
    ]


_EVERY_ACTIVATION = [
    Case("pair", _pair(2, 5, 96)),
    Case("packed", _packed(7, 3420), BFLOAT16),
    Case("extremes", lambda make: call(make.tensor([-1e4, -90, -11, 0, 1e-5, 11, 40, 1e4]), make.rand(8)), FLOAT32),
    Case("over 2 GiB", _pair(600000, 4096), BFLOAT16, "huge"),
]
_LAYOUTS = [
    Case("odd packed", _packed(5, 37), FLOAT16),
    Case("offset by one", lambda make: call(make.randn(6, 65)[:, 1:], make.randn(64, 6).T), FLOAT32),
    Case("expanded", lambda make: call(make.randn(1, 40).expand(3, 40), make.randn(3, 1).expand(3, 40)), FLOAT32),
    Case("mixed dtypes", lambda make: call(make.randn(3, 40), make.randn(3, 40, dtype=torch.float32)), BFLOAT16),
    Case("scalar", _pair(), FLOAT32),
    Case("empty batch", _packed(0, 64), BFLOAT16),
    Case("no columns", _pair(4, 0), BFLOAT16),
    Case("one long row", _pair(40001), FLOAT32),
    Case("streamed", _packed(1600, 5504), BFLOAT16, "large"),
    Case("packed over 2 GiB", _packed(300000, 5504), BFLOAT16, "huge"),
]

SUITES = {
    "silu_and_mul": Suite(
        _EVERY_ACTIVATION + _LAYOUTS,
        [*_rows("cuda", 16384, 5504, hot=True), *_rows("cpu", 4096, 11008, hot=True)],
        _eager(F.silu),
        [Peer("liger", _liger_silu)],
    ),
    "gelu_and_mul": Suite(
        _EVERY_ACTIVATION, [_rows("cuda", 16384, 5504)[1], _rows("cpu", 4096, 4096)[1]], _eager(F.gelu)
    ),
    "gelu_tanh_and_mul": Suite(
        _EVERY_ACTIVATION,
        [_rows("cuda", 16384, 5504)[1], _rows("cpu", 4096, 4096)[1]],
        _eager(functools.partial(F.gelu, approximate="tanh")),
        [Peer("liger", _liger_gelu_tanh)],
    ),
}
