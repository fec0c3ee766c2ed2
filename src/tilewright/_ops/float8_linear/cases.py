"""Sample inputs and benchmarks for the float8 linear layer."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._testing.comparison import float8_products
from tilewright._testing.suite import BFLOAT16, HALVES, Arguments, Benchmark, Case, Inputs, Peer, Suite, call


def _layer(
    rows: int, inputs: int, outputs: int, *, bias: bool = False, transposed: bool = False, **options: Any
) -> Callable[[Inputs], Arguments]:
    def arguments(make: Inputs) -> Arguments:
        x, shape = make.randn(rows, inputs), (inputs, outputs) if transposed else (outputs, inputs)
        weight = make.randn(*shape, scale=inputs**-0.5, **options)
        return call(x, weight.T if transposed else weight, make.randn(outputs) if bias else None, True)

    return arguments


def _uneven_rows(make: Inputs) -> Arguments:
    """One is zero, and the others' magnitudes span 2^24."""
    magnitudes = (
        torch.arange(13, device=make.device).mul(2).exp2().index_fill(0, torch.tensor(3, device=make.device), 0)
    )
    return call(make.tensor(make.noise(13, 40) * magnitudes[:, None]), make.randn(24, 40))


def _also_evened(function: Callable[..., Tensor], *args: Any) -> tuple[Tensor, Tensor]:
    """Errors count against a result's largest value, which would hide the small rows'."""
    y = function(*args)
    return y, y.detach() * torch.arange(len(y), device=y.device).mul(-2).exp2().to(y.dtype)[:, None]


def _timed(rows: int, inputs: int, outputs: int) -> list[Benchmark]:
    name, flops, arguments = f"{rows}x{inputs} to {outputs}", 2 * rows * inputs * outputs, _layer(rows, inputs, outputs)
    return [
        Benchmark(name, "cuda", arguments, flops=flops),
        Benchmark(f"{name} +bwd", "cuda", arguments, flops=3 * flops, backward=True),
    ]


_AT_THE_LIMIT = "only under Triton 3.9, in a kernel that uses every register it may"
_UNALIGNED = "only for rows of odd lengths, on a GPU that gains nothing from float8; not timed"
ALLOWED_SPILLS = {
    ("sm80", "_kernels.float8.gpu.tw_float8_cast"): (96, _UNALIGNED),
    ("sm86", "_kernels.float8.gpu.tw_float8_cast"): (96, _UNALIGNED),
    ("sm89", "_kernels.float8.gpu_fused.tw_float8_gate"): (288, "the backward encodes five copies by hand; not timed"),
    ("sm90", "_kernels.float8.gpu_fused.tw_float8_gate"): (16, _AT_THE_LIMIT),
    ("sm90", "_kernels.product.gpu_float8_hopper.tw_matmul_float8_hopper"): (48, _AT_THE_LIMIT),
}

SUITES = {
    "float8_linear": Suite(
        cases=[
            Case("several tiles", _layer(130, 144, 136, bias=True), BFLOAT16),
            Case("uneven rows", _uneven_rows, BFLOAT16, adapter=_also_evened),
            Case("odd sizes", _layer(7, 37, 131, bias=True), size="large"),
            Case(
                "a float32 weight, column-major",
                _layer(9, 48, 136, transposed=True, dtype=torch.float32),
                BFLOAT16,
                "large",
            ),
            Case("many tiles", _layer(2300, 1160, 2056), HALVES, "large"),
            Case("over 2 GiB", _layer(600000, 4096, 4096), BFLOAT16, "huge"),
        ],
        benchmarks=[*_timed(16384, 2048, 2048), *_timed(8192, 4096, 14336)],
        peers=[Peer("bfloat16", lambda: lambda x, weight, bias, keep: F.linear(x, weight, bias))],
        compare=float8_products,
    ),
}
