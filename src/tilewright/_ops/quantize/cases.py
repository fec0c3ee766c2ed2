"""Sample inputs and benchmarks for the low-precision formats."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.quantize import reference
from tilewright._ops.quantize.samples import packed_bytes, packed_weight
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


def _in_groups(grad: bool) -> list[Case]:
    def case(name: str, format: str, shape: tuple[int, ...], dtypes: Any, size: Any = "small", **options: Any) -> Case:
        def narrowed(function: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
            return function(x.to(dtypes[0]), *args, **kwargs)  # the scales take x's dtype, so float64 has other ones

        return Case(f"{format} {name}", _plain(format, *shape, grad=grad, **options), dtypes, size, narrowed)

    return [
        case("weights", "int4", (6, 256), BFLOAT16),
        case("zero points, odd groups", "int4", (7, 45), FLOAT32, group_size=9, symmetric=False),
        case("long rows", "int8", (3, 2064), FLOAT16),
        case("weights", "nf4", (6, 128), BFLOAT16),
        case("blocks", "fp8_e4m3", (10, 48), BFLOAT16, group_size=(4, 32)),
        case("empty batch", "int4", (0, 256), BFLOAT16),
        case("many tiles", "int4", (70, 2048), BFLOAT16, "large"),
        case("over 2 GiB", "int4", (600000, 4096), BFLOAT16, "huge"),
    ]


def _stored(name: str, dtypes: Any, format: str, *shape: int, **options: Any) -> Case:
    return Case(
        f"{format} {name}", lambda make: call(packed_weight(make, format, *shape, **options), make.dtype), dtypes
    )


def _from_packed(function: Callable[..., Any], x: Tensor, format: str, **options: Any) -> Tensor:
    return function(reference.quantize(x, format, **options), x.dtype)


def _packed(format: str, *shape: int) -> Callable[[Inputs], Arguments]:
    return lambda make: call(packed_weight(make, format, *shape), make.dtype)


def _eager(x: Tensor, format: str, **options: Any) -> Any:
    """For float8, the usual few lines, which spend no time on infinities and NaN."""
    if format != "fp8_e4m3" or options:
        return reference.quantize(x, format, **options)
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
    count = math.prod(shape)
    packed = 0 if reads and writes else packed_bytes(format, shape)
    arguments = (_plain if reads else _packed)(format, *shape)
    return Benchmark(
        f"{format} {shape[0]}x{shape[1]}", device, arguments, 2 * count * (reads + writes) + packed, hot=hot
    )


SUITES = {
    "quantize": Suite(
        cases=_cases(grad=False) + _in_groups(grad=False),
        benchmarks=[
            _row("cuda", "nvfp4", 16384, 8192, reads=2, hot=True),
            _row("cuda", "fp8_e4m3", 16384, 8192, reads=2),
            _row("cuda", "mxfp8", 16384, 8192, reads=1),
            _row("cuda", "int4", 16384, 8192, reads=1),
            _row("cuda", "nf4", 16384, 8192, reads=1),
            _row("cpu", "int4", 1024, 4096, reads=1),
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
        cases=[
            *_cases(grad=False, adapter=_from_packed),
            _stored("weights", BFLOAT16, "nf4", 48, 256),
            _stored("permuted stack", BFLOAT16, "int4", 3, 5, 256, permuted=True),
            _stored("zero points, odd groups", FLOAT32, "int4", 21, 77, group_size=9, symmetric=False),
            _stored("a scale for each row", BFLOAT16, "int8", 5, 256, scale_by_row=True),
        ],
        benchmarks=[_row("cuda", format, 16384, 8192, reads=0, writes=1) for format in ("nvfp4", "int4", "nf4")],
    ),
    "fake_quantize": Suite(
        cases=_cases(grad=True) + _in_groups(grad=True),
        benchmarks=[_row("cuda", "nvfp4", 16384, 8192, reads=2, writes=1)],
    ),
}
