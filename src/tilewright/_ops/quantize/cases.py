"""Sample inputs and benchmarks for the low-precision formats."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.formats import FORMATS
from tilewright._ops.quantize import reference
from tilewright._testing.suite import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    Adapter,
    Arguments,
    Benchmark,
    Case,
    Inputs,
    Peer,
    Suite,
    call,
)


def _plain(format: str, *shape: int, grad: bool = False, **options: Any) -> Callable[[Inputs], Arguments]:
    return lambda make: call(make.randn(*shape, scale=3.0, grad=grad), format, **options)


def _cases(grad: bool, adapter: Adapter | None = None) -> list[Case]:
    def case(name: str, format: str, shape: tuple[int, ...], dtypes: Any, size: Any = "small", **options: Any) -> Case:
        return Case(f"{format} {name}", _plain(format, *shape, grad=grad, **options), dtypes, size, adapter)

    def sliced(make: Inputs) -> Arguments:
        scale = make.tensor([0.25], dtype=torch.float32, grad=False)
        return call(make.randn(6, 200, grad=grad)[:, 1:130], "mxfp4", scale=scale)

    return [
        case("weights", "nvfp4", (3, 5, 64), BFLOAT16),
        case("weights", "fp8_e4m3", (15, 64), BFLOAT16),
        case("given scale", "fp8_e5m2fnuz", (15, 64), FLOAT32, scale=0.01),
        case("short last group", "fp6_e2m3", (7, 45), FLOAT16),
        case("empty batch", "nvfp4", (0, 64), BFLOAT16),
        Case("mxfp4 sliced rows", sliced, FLOAT32, adapter=adapter),
        case("many tiles", "mxfp8", (300, 1024), BFLOAT16, "large"),
        case("70000 rows", "fp6_e2m3", (70000, 5), FLOAT16, "large"),
        case("over 2 GiB", "nvfp4", (600000, 4096), BFLOAT16, "huge"),
    ]


def _from_packed(function: Callable[..., Any], x: Tensor, format: str, **options: Any) -> Tensor:
    return function(reference.quantize(x, format, **options), x.dtype)


def _packed(format: str, *shape: int) -> Callable[[Inputs], Arguments]:
    return lambda make: call(reference.quantize(make.randn(*shape), format), make.dtype)


def _eager(x: Tensor, format: str, *, scale: Any = None) -> Any:
    """For float8, the usual few lines, which spend no time on infinities and NaN."""
    if format != "fp8_e4m3" or scale is not None:
        return reference.quantize(x, format, scale=scale)
    scale = x.abs().amax().float() / 448.0
    return (x.float() / scale).clamp(-448.0, 448.0).to(torch.float8_e4m3fn), scale


def _torchao() -> Callable[..., Any]:
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    def quantize(x: Tensor, format: str) -> Any:
        if format == "nvfp4":
            return nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().amax()))
        if format == "mxfp8":
            return to_mx(x, torch.float8_e4m3fn, 32)
        raise NotImplementedError(f"no function for {format}")

    return quantize


def _row(device: Any, format: str, *shape: int, reads: int, writes: int = 0, hot: bool = False) -> Benchmark:
    """A row that moves the 16-bit values `reads` + `writes` times, and the packed form unless it does both."""
    spec, count = FORMATS[format], math.prod(shape)
    packed = 0 if reads and writes else count * spec.element.bits // 8 + (spec.block and count // spec.block)
    arguments = (_plain if reads else _packed)(format, *shape)
    return Benchmark(
        f"{format} {shape[0]}x{shape[1]}", device, arguments, 2 * count * (reads + writes) + packed, hot=hot
    )


SUITES = {
    "quantize": Suite(
        cases=_cases(grad=False),
        benchmarks=[
            _row("cuda", "nvfp4", 16384, 8192, reads=2, hot=True),
            _row("cuda", "fp8_e4m3", 16384, 8192, reads=2),
            _row("cuda", "mxfp8", 16384, 8192, reads=1),
            _row("cpu", "fp8_e4m3", 4096, 4096, reads=2),
            _row("cpu", "nvfp4", 4096, 4096, reads=2, hot=True),
        ],
        eager=_eager,
        peers=[
            Peer("torchao", _torchao, ("cpu", "cuda")),
            Peer("torchao compiled", lambda: torch.compile(_torchao(), dynamic=False), ("cpu", "cuda")),
        ],
    ),
    "dequantize": Suite(
        cases=_cases(grad=False, adapter=_from_packed),
        benchmarks=[_row("cuda", "nvfp4", 16384, 8192, reads=0, writes=1)],
    ),
    "fake_quantize": Suite(
        cases=_cases(grad=True),
        benchmarks=[_row("cuda", "nvfp4", 16384, 8192, reads=2, writes=1)],
    ),
}
