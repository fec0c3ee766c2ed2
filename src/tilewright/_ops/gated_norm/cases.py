"""Sample inputs and benchmarks for the gated RMSNorm."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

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


def _weight(make: Inputs, width: int, **options: Any) -> Tensor:
    return make.randn(width, mean=1.0, scale=0.3, **options)


def _plain(*shape: int, gate_scale: float = 1.0, **options: Any) -> Callable[[Inputs], Arguments]:
    return lambda make: call(
        make.randn(*shape), make.randn(*shape, scale=gate_scale), _weight(make, shape[-1]), **options
    )


def _sliced(tokens: int, heads: int, width: int, before: int) -> Callable[[Inputs], Arguments]:
    """The gate is the last columns of a wider projection."""

    def arguments(make: Inputs) -> Arguments:
        x, projected = make.randn(tokens, heads, width), make.randn(tokens, before + heads * width)
        return call(x, projected[:, before:].unflatten(1, (heads, width)), _weight(make, width))

    return arguments


def _interleaved(make: Inputs) -> Arguments:
    """Qwen3-Next keeps the gates of each key head beside its queries, keys and values."""
    gate = make.randn(2, 5, 3, 6, 32)[:, :, :, 4:]
    return call(make.randn(*gate.shape), gate, _weight(make, 32))


def _eager(x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    if weight is not None and weight.dtype != x.dtype:
        return _eager(x.float(), gate.float(), weight.float(), eps).to(x.dtype)
    return (F.rms_norm(x, x.shape[-1:], weight, eps) * F.silu(gate)).to(x.dtype)


def _fla() -> Callable[..., Any]:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return lambda x, gate, weight: rms_norm_gated(x, gate, weight, None, "swish", eps=1e-6)


def _rows(device: Any, rows: int, width: int) -> list[Benchmark]:
    arguments, size = _plain(rows, width), rows * width * 2
    return [
        Benchmark(f"{rows}x{width}", device, arguments, 3 * size),
        Benchmark(f"{rows}x{width} +bwd", device, arguments, 8 * size, backward=True),
    ]


SUITES = {
    "gated_rms_norm": Suite(
        cases=[
            Case("heads", _plain(2, 5, 4, 128)),
            Case("sliced gate", _sliced(7, 3, 64, 136), BFLOAT16),
            Case("unaligned gate", _sliced(7, 3, 64, 5), FLOAT16),
            Case("interleaved gate", _interleaved, BFLOAT16),
            Case("odd width", _plain(37, 67), FLOAT32 + BFLOAT16),
            Case("one column", _plain(5, 1, eps=0.5), FLOAT32),
            Case("one axis", _plain(130), BFLOAT16),
            Case("saturated gate", _plain(9, 64, gate_scale=60.0), FLOAT32),
            Case("no weight", lambda make: call(make.randn(7, 96), make.randn(96, 7).T), FLOAT16),
            Case(
                "frozen weight",
                lambda make: call(make.randn(7, 128), make.randn(7, 128), _weight(make, 128, grad=False)),
                BFLOAT16,
            ),
            Case(
                "float32 weight",
                lambda make: call(make.randn(7, 96), make.randn(7, 96), _weight(make, 96, dtype=torch.float32)),
                HALVES,
            ),
            Case(
                "float32 gate",
                lambda make: call(make.randn(7, 96), make.randn(7, 96, dtype=torch.float32), _weight(make, 192)[::2]),
                BFLOAT16,
            ),
            Case("empty batch", _plain(0, 128), BFLOAT16),
            Case("no columns", _plain(3, 0), FLOAT32),
            Case("many tiles", _plain(700, 128), BFLOAT16),
            Case("3000 columns", _plain(3, 3000), BFLOAT16),
            Case("20001 columns", _plain(3, 20001), FLOAT32),
            Case("70000 rows", _plain(70000, 8), FLOAT32, "large"),
            Case("streamed", _sliced(1030, 32, 128, 256), FLOAT32, "large"),
            Case("8192 columns", _plain(40, 8192), FLOAT32 + BFLOAT16, "large"),
            Case("140000 columns", _plain(5, 140000), BFLOAT16, "large"),
            Case("over 2 GiB", _plain(17000000, 128), BFLOAT16, "huge"),
        ],
        benchmarks=[
            *_rows("cuda", 524288, 128),
            Benchmark("16384x32x128 sliced gate", "cuda", _sliced(16384, 32, 128, 8192), 3 * 524288 * 128 * 2),
            *_rows("cuda", 16384, 4096),
            Benchmark("32x128 host", "cuda", _plain(32, 128), host=True),
            *_rows("cpu", 65536, 128),
            Benchmark("32x128 host", "cpu", _plain(32, 128), host=True),
        ],
        eager=_eager,
        peers=[Peer("fla", _fla)],
    ),
}
