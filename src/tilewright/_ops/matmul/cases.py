"""Sample inputs and benchmarks for the products."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.matmul import peers
from tilewright._ops.quantize.reference import dequantize
from tilewright._ops.quantize.samples import packed_bytes, packed_weight
from tilewright._runtime.torch_internals import onednn_linear
from tilewright._testing.comparison import Comparison, Expected, rounded_intermediates
from tilewright._testing.suite import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    HALVES,
    Arguments,
    Benchmark,
    Case,
    Inputs,
    Peer,
    Suite,
    call,
)


def _product(rows: int, columns: int, size_k: int, **options: Any) -> Callable[[Inputs], Arguments]:
    return lambda make: call(make.randn(rows, size_k), make.randn(size_k, columns), **options)


def _shapes(a: tuple[int, ...], b: tuple[int, ...], **options: Any) -> Callable[[Inputs], Arguments]:
    return lambda make: call(make.randn(*a), make.randn(*b), **options)


def _layer(*shape: int, bias: bool = False, dtype: torch.dtype | None = None) -> Callable[[Inputs], Arguments]:
    """`shape` is that of the input, followed by the number of outputs."""
    *leading, size_k, columns = shape
    return lambda make: call(
        make.randn(*leading, size_k),
        make.randn(columns, size_k, scale=max(size_k, 1) ** -0.5, dtype=dtype),
        make.randn(columns, dtype=dtype) if bias else None,
    )


def _eager_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight.to(x.dtype), bias if bias is None else bias.to(x.dtype))


def _onednn() -> Callable[..., Any]:
    return lambda a, b: onednn_linear(a, b.T)


def _square(name: str, device: Any, size: int, dtype: torch.dtype, precision: str = "ieee", **more: Any) -> Benchmark:
    arguments = _product(size, size, size, **({} if precision == "ieee" else {"precision": precision}))
    return Benchmark(name, device, arguments, 3 * size**2 * dtype.itemsize, 2 * size**3, dtype=dtype, **more)


def _cpu_layer(rows: int, size_k: int, columns: int, dtype: torch.dtype, *, backward: bool = False) -> Benchmark:
    name = f"{rows}x{size_k}x{columns} {str(dtype).removeprefix('torch.')}{' +bwd' * backward}"
    size, passes = (rows * size_k + size_k * columns + rows * columns) * dtype.itemsize, 3 if backward else 1
    flops = 2 * rows * size_k * columns
    return Benchmark(name, "cpu", _layer(rows, size_k, columns), passes * size, passes * flops, backward, dtype)


def packed_layer(
    format: str, *shape: int, bias: bool = False, int8: bool = False, **options: Any
) -> Callable[[Inputs], Arguments]:
    """As `_layer`."""
    *leading, size_k, columns = shape

    def arguments(make: Inputs) -> Arguments:
        x, added = make.randn(*leading, size_k), make.randn(columns) if bias else None
        weight = packed_weight(make, format, columns, size_k, **options)
        return call(x, weight, added, activations="int8") if int8 else call(x, weight, added)

    return arguments


def _sliced(make: Inputs) -> Arguments:
    return call(
        make.randn(5, 600)[:, 3:515:2], packed_weight(make, "int4", 48, 256), make.randn(48, dtype=torch.float32)
    )


def _with_int8_activations(result: Tensor, expected: Expected) -> Comparison:
    """A CPU may round x to 127 steps of its largest value or finer. That passes up to five standard deviations."""
    error, allowed = rounded_intermediates(result, expected)
    if result.is_cpu and expected.name.startswith("output"):
        (x, weight, _), options = expected.arguments()
        if options.get("activations"):
            allowed += 5 * x.abs().max().item() / 127 / math.sqrt(12) * dequantize(weight).norm(dim=1).max().item()
    return Comparison(error, allowed)


def _packed_row(
    device: Any,
    format: str,
    rows: int,
    size_k: int,
    columns: int,
    *,
    int8: bool = False,
    host: bool = False,
    **options: Any,
) -> Benchmark:
    name = f"{format} {rows}x{size_k}x{columns}{', int8 activations' * int8}{', host' * host}"
    return Benchmark(
        name,
        device,
        packed_layer(format, rows, size_k, columns, int8=int8, **options),
        packed_bytes(format, (columns, size_k), options.get("group_size")) + 2 * rows * (size_k + columns),
        0 if int8 else 2 * rows * size_k * columns,
        host=host,
        without=("compile", *(peer for peer, its_format in _PEERS_FORMATS.items() if its_format != format)),
    )


_PEERS_FORMATS = {"humming": "int4", "bitsandbytes": "nf4"}
_LLAMA_8B_MLP = (4096, 28672), (14336, 4096)

# With the cases below, these reach each of a CPU's codecs and integer kernels, at sizes that end within a vector.
_UNEVEN: dict[str, Any] = {"group_size": 64, "symmetric": False}
_CPU_EDGES = {
    "nf4, 7 rows": packed_layer("nf4", 7, 2250, 21),
    "int8, zero points, 3 rows": packed_layer("int8", 3, 2250, 21, **_UNEVEN),
    "int8, zero points, 3 rows of int8": packed_layer("int8", 3, 2250, 21, int8=True, **_UNEVEN),
    "int4, zero points, 37 rows of int8": packed_layer("int4", 37, 2250, 21, int8=True, **_UNEVEN),
    "nvfp4, 2 rows of int8": packed_layer("nvfp4", 2, 560, 21, int8=True),
    "mxfp4, 9 rows of int8": packed_layer("mxfp4", 9, 544, 21, int8=True),
}

SUITES = {
    "matmul": Suite(
        cases=[
            Case("aligned", _product(80, 48, 96), FLOAT32 + BFLOAT16),
            Case("7x5x3", _product(7, 5, 3), FLOAT32),
            Case("13x17x9", _product(13, 17, 9), FLOAT32),
            Case("3x8x2", _product(3, 8, 2), FLOAT32),
            Case("65x63x31", _product(65, 63, 31), BFLOAT16),
            Case("empty K", _product(32, 48, 0), FLOAT32),
            Case("no rows", _product(0, 48, 32), FLOAT32),
            Case("transposed", lambda make: call(make.randn(96, 80).T, make.randn(48, 96).T), BFLOAT16),
            Case("strided", lambda make: call(make.randn(9, 14)[:, ::2], make.randn(7, 15)[:, ::3]), FLOAT32),
            Case("batches", _shapes((2, 1, 32, 48), (3, 48, 32)), BFLOAT16),
            Case("matrix times vector", _shapes((33, 21), (21,)), FLOAT32),
            Case("long K", _product(32, 32, 1200), FLOAT32),
            Case("batches with long K", _shapes((2, 9, 1100), (2, 1100, 5)), FLOAT32),
            Case("split", _product(70, 33, 100, precision="split"), FLOAT32),
            Case("split batches", _shapes((2, 20, 35), (2, 35, 9), precision="split"), FLOAT32),
            Case("many blocks", _product(1104, 2064, 528), FLOAT32, "large"),
            Case("many 16-bit blocks", _product(4240, 1040, 80), HALVES, "large"),
            Case("unaligned blocks", _product(1101, 2065, 65), BFLOAT16, "large"),
            Case("split with long K", _product(130, 150, 9000, precision="split"), FLOAT32, "large"),
            Case("over 2 GiB", _product(600000, 256, 4096), BFLOAT16, "huge"),
        ],
        benchmarks=[
            _square("4096³ float32", "cuda", 4096, torch.float32, backend="triton"),
            _square("4096³ float32 split", "cuda", 4096, torch.float32, "split"),
            _square("4096³", "cuda", 4096, torch.bfloat16, backend="triton"),
            _square("1024³ float32", "cpu", 1024, torch.float32, backend="cpu"),
        ],
        eager=lambda a, b, precision="ieee": a @ b,
        peers=[Peer("onednn", _onednn, ("cpu",), backward=False)],
        compare=rounded_intermediates,
    ),
    "linear": Suite(
        cases=[
            Case("layer", _layer(2, 40, 96, 48, bias=True), FLOAT32 + BFLOAT16),
            Case("decoding", _layer(3, 1, 208, 80), FLOAT16),
            Case("one axis", _layer(21, 33, bias=True), FLOAT32),
            Case("float32 parameters", _layer(80, 96, 48, bias=True, dtype=torch.float32), BFLOAT16),
            Case("frozen weight", lambda make: call(make.randn(80, 96), make.randn(48, 96, grad=False)), BFLOAT16),
            Case("empty batch", _layer(0, 96, 48, bias=True), BFLOAT16),
            Case("no inputs", _layer(80, 0, 48, bias=True), FLOAT32),
            Case("long rows", _layer(11, 4500, 70, bias=True), FLOAT32, "large"),
            Case("several blocks of K", _layer(48, 560, 528, bias=True), BFLOAT16, "large"),
            Case("over 2 GiB", _layer(600000, 256, 4096), BFLOAT16, "huge"),
        ],
        benchmarks=[
            _cpu_layer(512, 576, 1536, torch.float32, backward=True),
            _cpu_layer(128, 576, 576, torch.bfloat16, backward=True),
            _cpu_layer(1, 4096, 11008, torch.float32),
            _cpu_layer(1, 4096, 11008, torch.bfloat16),
        ],
        eager=_eager_linear,
        compare=rounded_intermediates,
    ),
    "quantized_linear": Suite(
        cases=[
            Case("int4", packed_layer("int4", 2, 8, 256, 48, bias=True), BFLOAT16 + FLOAT32),
            Case("int4, one row", packed_layer("int4", 256, 48), BFLOAT16),
            Case("int4, 17 rows", packed_layer("int4", 17, 256, 48), BFLOAT16),
            Case("int4, sliced input", _sliced, BFLOAT16),
            Case("int4, permuted", packed_layer("int4", 2, 256, 48, permuted=True), BFLOAT16),
            Case("int4, zero points", packed_layer("int4", 2, 256, 48, group_size=32, symmetric=False), FLOAT16),
            Case("int4, odd sizes", packed_layer("int4", 3, 77, 21, group_size=9, symmetric=False, bias=True), FLOAT32),
            Case("int4, short last group", packed_layer("int4", 2, 192, 48), BFLOAT16),
            Case("int8", packed_layer("int8", 1, 256, 48), BFLOAT16),
            Case("int8, zero points", packed_layer("int8", 16, 256, 48, group_size=128, symmetric=False), BFLOAT16),
            Case("nf4", packed_layer("nf4", 16, 256, 48), BFLOAT16),
            Case("mxfp4", packed_layer("mxfp4", 1, 256, 48), BFLOAT16),
            Case("nvfp4, a scale for each row", packed_layer("nvfp4", 2, 256, 48, scale_by_row=True), BFLOAT16),
            Case("fp8_e4m3", packed_layer("fp8_e4m3", 16, 256, 48), BFLOAT16),
            Case("fp8_e4m3 in groups", packed_layer("fp8_e4m3", 2, 256, 48, group_size=128), FLOAT16),
            Case("fp6_e2m3", packed_layer("fp6_e2m3", 2, 45, 21), FLOAT32),
            Case("int4, int8 activations", packed_layer("int4", 1, 256, 48, int8=True), BFLOAT16),
            Case("int8, int8 activations", packed_layer("int8", 17, 256, 48, int8=True, bias=True), BFLOAT16),
            Case("no rows", packed_layer("int4", 0, 256, 48, bias=True), BFLOAT16),
            Case("no inputs", packed_layer("int4", 3, 0, 48, bias=True), FLOAT32),
            Case("no outputs", packed_layer("int4", 3, 256, 0), FLOAT32),
            Case("int4, long rows", packed_layer("int4", 16, 4096, 272), BFLOAT16, "large"),
            Case("int4, many rows", packed_layer("int4", 300, 1024, 528, bias=True), BFLOAT16, "large"),
            Case("nf4, many rows", packed_layer("nf4", 300, 1024, 528), BFLOAT16, "large"),
            Case("fp8_e4m3, 40 rows", packed_layer("fp8_e4m3", 40, 1056, 200), BFLOAT16, "large"),
            Case("int4, many rows of int8", packed_layer("int4", 70, 1024, 144, int8=True), BFLOAT16, "large"),
            *[Case(name, arguments, FLOAT32, "large") for name, arguments in _CPU_EDGES.items()],
            Case("over 2 GiB", packed_layer("int8", 1, 16384, 140000), BFLOAT16, "huge"),
        ],
        benchmarks=[
            *[_packed_row("cuda", "int4", rows, *shape) for shape in _LLAMA_8B_MLP for rows in (1, 16, 4096)],
            *[
                _packed_row("cuda", format, rows, 4096, 28672)
                for format in ("nf4", "mxfp4", "nvfp4", "int8", "fp8_e4m3")
                for rows in (1, 16)
            ],
            *[_packed_row("cuda", "int4", rows, 4096, 28672) for rows in (64, 256)],
            _packed_row("cuda", "nf4", 4096, 4096, 28672),
            _packed_row("cuda", "int4", 1, 2048, 2048, host=True),
            _packed_row("cpu", "int4", 1, 4096, 11008, group_size=32),
            _packed_row("cpu", "int4", 1, 4096, 11008, int8=True, group_size=32),
            _packed_row("cpu", "int4", 128, 2048, 2048, int8=True, group_size=32),
            _packed_row("cpu", "int8", 1, 4096, 11008, int8=True),
            _packed_row("cpu", "nf4", 128, 2048, 2048),
        ],
        eager=peers.on_dense_weight,
        peers=[
            Peer("humming", lambda: peers.on_humming_weight, backward=False),
            Peer("bitsandbytes", lambda: peers.on_bitsandbytes_weight),
        ],
        compare=_with_int8_activations,
    ),
}
