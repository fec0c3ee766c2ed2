"""Sample inputs and benchmarks for `lora_linear`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.attention.cases import seeded
from tilewright._ops.lora.reference import Adapter
from tilewright._ops.matmul.peers import on_bitsandbytes_weight
from tilewright._ops.quantize.samples import packed_weight
from tilewright._testing.comparison import rounded_intermediates
from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Arguments, Benchmark, Case, Inputs, Peer, Suite, call


def adapter_of(
    make: Inputs,
    inputs: int,
    outputs: int,
    rank: int,
    dropout_p: float = 0.0,
    dtype: torch.dtype | None = torch.float32,
) -> Adapter:
    a = make.randn(rank, inputs, scale=max(inputs, 1) ** -0.5, dtype=dtype)
    return Adapter(a, make.randn(outputs, rank, scale=max(rank, 1) ** -0.5, dtype=dtype), 1.5, dropout_p)


def layer(
    *shape: int, rank: int, bias: bool = False, frozen: bool = True, grad: bool = True, **options: Any
) -> Callable[[Inputs], Arguments]:
    """`shape` is that of the input, followed by the number of outputs."""
    *leading, inputs, outputs = shape

    def arguments(make: Inputs) -> Arguments:
        x = make.randn(*leading, inputs, grad=grad)
        weight = make.randn(outputs, inputs, scale=max(inputs, 1) ** -0.5, grad=not frozen)
        a, b, scale, dropout_p = adapter_of(make, inputs, outputs, rank, **options)
        return call(x, weight, a, b, make.randn(outputs) if bias else None, scale=scale, dropout_p=dropout_p)

    return arguments


def quantized_layer(
    format: str,
    rows: int,
    inputs: int,
    outputs: int,
    *,
    rank: int = 16,
    bias: bool = False,
    dropout_p: float = 0.0,
    **options: Any,
) -> Callable[[Inputs], Arguments]:
    def arguments(make: Inputs) -> Arguments:
        x, (a, b, scale, _) = make.randn(rows, inputs), adapter_of(make, inputs, outputs, rank)
        weight = packed_weight(make, format, outputs, inputs, **options)
        return call(x, weight, a, b, make.randn(outputs) if bias else None, scale=scale, dropout_p=dropout_p)

    return arguments


def _strided(make: Inputs) -> Arguments:
    x, weight = make.randn(70, 2, 9).permute(2, 1, 0)[..., 3:67], make.randn(64, 48, scale=0.1).T
    return call(x, weight, make.randn(64, 8, scale=0.1).T, make.randn(48, 17, scale=0.3)[:, 1::2])


def _as_peft(x: Tensor, weight: Any, a: Tensor, b: Tensor, bias: Any, *, scale: float, dropout_p: float) -> Tensor:
    """PEFT's steps under autocast, with its cast of x to the adapter's dtype. A packed base is bitsandbytes'."""
    base = F.linear if isinstance(weight, Tensor) else on_bitsandbytes_weight
    with torch.autocast(x.device.type, x.dtype, enabled=x.dtype is not torch.float32):
        return base(x, weight, bias) + F.linear(F.linear(F.dropout(x.to(a.dtype), dropout_p), a), b) * scale


def _timed(
    device: Any, rows: int, inputs: int, outputs: int, rank: int, dropout_p: float = 0.0, nf4: bool = False
) -> Benchmark:
    name = f"{'nf4 ' * nf4}{rows}x{inputs}x{outputs}, rank {rank}{', dropout' if dropout_p else ''} +bwd"
    flops = 2 * rows * (2 * inputs * outputs + 3 * rank * (inputs + outputs))
    kind = functools.partial(quantized_layer, "nf4") if nf4 else layer
    arguments = kind(rows, inputs, outputs, rank=rank, dropout_p=dropout_p)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return Benchmark(name, device, arguments, flops=flops, backward=True, dtype=dtype, without=("eager", "compile"))


SUITES = {
    "lora_linear": Suite(
        cases=[
            Case("rank 16", layer(2, 9, 64, 48, rank=16, bias=True, frozen=False)),
            Case("odd sizes", layer(37, 67, 33, rank=5, dtype=None), FLOAT32 + BFLOAT16),
            Case("rank 72 with dropout", layer(70, 80, 48, rank=72, dropout_p=0.25), BFLOAT16, adapter=seeded),
            Case("odd, with dropout", layer(19, 35, 21, rank=3, dropout_p=0.5), FLOAT32, adapter=seeded),
            Case("all dropped", layer(5, 16, 16, rank=4, dropout_p=1.0), FLOAT32, adapter=seeded),
            Case("several parts", layer(300, 32, 272, rank=24, grad=False), FLOAT16),
            Case("strided", _strided, BFLOAT16),
            Case("nf4", quantized_layer("nf4", 18, 256, 48, bias=True), BFLOAT16),
            Case(
                "permuted int4, dropout",
                quantized_layer("int4", 2, 256, 48, bias=True, dropout_p=0.25, permuted=True),
                BFLOAT16,
                adapter=seeded,
            ),
            Case("no rows", layer(0, 16, 8, rank=4, frozen=False), FLOAT32),
            Case("no ranks", layer(3, 16, 8, rank=0), FLOAT32),
            Case("no inputs", layer(3, 0, 8, rank=4, bias=True), FLOAT32),
            Case("many tiles", layer(4200, 64, 504, rank=16), size="large"),
            Case("many tiles, dropout", layer(2200, 80, 272, rank=64, dropout_p=0.1), BFLOAT16, "large", seeded),
            Case("nf4, many tiles", quantized_layer("nf4", 4200, 256, 528), BFLOAT16, "large"),
            Case("over 2 GiB", layer(300000, 4096, 4096, rank=16), BFLOAT16, "huge"),
            Case("over 2 GiB, dropout", layer(300000, 4096, 4096, rank=32, dropout_p=0.1), BFLOAT16, "huge"),
        ],
        benchmarks=[
            _timed("cuda", 16384, 4096, 4096, 16),
            _timed("cuda", 16384, 4096, 4096, 64, 0.1),
            _timed("cuda", 4096, 4096, 14336, 16, nf4=True),
            _timed("cpu", 1024, 576, 1536, 16),
        ],
        peers=[Peer("peft", lambda: _as_peft, ("cuda", "cpu"))],
        compare=rounded_intermediates,
    ),
}
