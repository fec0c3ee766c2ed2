"""Sample inputs and benchmarks for RMSNorm."""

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


def _plain(*shape: int, **options: Any) -> Callable[[Inputs], Arguments]:
    return lambda make: call(make.randn(*shape), make.randn(shape[-1], mean=1.0, scale=0.3), **options)


def _added(*shape: int, residual: torch.dtype | None = None, **options: Any) -> Callable[[Inputs], Arguments]:
    return lambda make: call(
        make.randn(*shape), make.randn(*shape, dtype=residual), make.randn(shape[-1], mean=1.0, scale=0.3), **options
    )


def _eager(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0, out: Any = None
) -> Tensor:
    if weight is not None and (weight_offset or weight.dtype != x.dtype):
        return F.rms_norm(x.float(), x.shape[-1:], weight.float() + weight_offset, eps).to(x.dtype)
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _eager_added(x: Tensor, residual: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _eager(total, *args, **kwargs).to(x.dtype), total.to(residual.dtype)


def _liger() -> Callable[..., Any]:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    # Its default overwrites the incoming gradient, which a benchmark uses again.
    return lambda x, weight: LigerRMSNormFunction.apply(x, weight, 1e-6, 0.0, "llama", False)


def _liger_added() -> Callable[..., Any]:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    return lambda x, residual, weight: LigerFusedAddRMSNormFunction.apply(
        x, residual, weight, 1e-6, 0.0, "llama", False
    )


def _flashinfer() -> Callable[..., Any]:
    from flashinfer.norm import rmsnorm

    return rmsnorm


def _rows(device: Any, rows: int, width: int, *, added: bool = False, hot: bool = False) -> list[Benchmark]:
    arguments, size = (_added if added else _plain)(rows, width), rows * width * 2
    forward, both = (4, 8) if added else (2, 5)
    return [
        Benchmark(f"{rows}x{width}", device, arguments, forward * size, hot=hot),
        Benchmark(f"{rows}x{width} +bwd", device, arguments, both * size, backward=True, hot=hot),
    ]


def _with_out(make: Inputs) -> Arguments:
    return _plain(4096, 4096, out=make.randn(4096, 4096))(make)


SUITES = {
    "rms_norm": Suite(
        cases=[
            Case("llama", _plain(2, 9, 576)),
            Case("one column", _plain(5, 1, eps=0.5), FLOAT32),
            Case("one axis", _plain(130), BFLOAT16),
            Case("odd width", _plain(37, 67)),
            Case("gemma", _plain(6, 256, weight_offset=1.0), BFLOAT16),
            Case("no weight", lambda make: call(make.randn(7, 96)), FLOAT16),
            Case("no eps", _plain(3, 64, eps=0.0), FLOAT32),
            Case("frozen weight", lambda make: call(make.randn(7, 96), make.randn(96, grad=False)), BFLOAT16),
            Case("float32 weight", lambda make: call(make.randn(7, 96), make.randn(96, dtype=torch.float32)), HALVES),
            Case("empty batch", _plain(0, 7168), BFLOAT16),
            Case("no columns", _plain(3, 0), FLOAT32),
            Case("sliced rows", lambda make: call(make.randn(6, 200)[:, 1:129], make.randn(256)[::2]), FLOAT16),
            Case("heads", lambda make: call(make.randn(2, 5, 3, 64).transpose(1, 2), make.randn(64)), BFLOAT16),
            Case("transposed", lambda make: call(make.randn(40, 9).T, make.randn(40)), FLOAT32),
            Case("expanded", lambda make: call(make.randn(1, 48).expand(5, 48), make.randn(48)), FLOAT32),
            Case("many tiles", _plain(700, 128), BFLOAT16),
            Case("4096 columns", _plain(3, 4096), BFLOAT16),
            Case("10000 columns", _plain(3, 10000), BFLOAT16),
            Case("20001 columns", _plain(3, 20001), FLOAT32),
            Case("split row", _plain(2, 140000), BFLOAT16),
            Case("8192 columns", _plain(300, 8192), size="large"),
            Case("16384 columns", _plain(40, 16384), BFLOAT16, "large"),
            Case("65536 columns", _plain(33, 65536), FLOAT32 + BFLOAT16, "large"),
            Case("1000003 columns", _plain(3, 1000003), FLOAT32 + BFLOAT16, "large"),
            Case("70000 rows", _plain(70000, 24), FLOAT32, "large"),
            Case("streamed", _plain(2100, 4096), BFLOAT16, "large"),
            Case("over 2 GiB", _plain(600000, 4096), BFLOAT16, "huge"),
        ],
        benchmarks=[
            *_rows("cuda", 32768, 4096, hot=True),
            *_rows("cuda", 65536, 576),
            *_rows("cuda", 8192, 10000),
            *_rows("cuda", 2048, 65536),
            Benchmark("1x4096 host", "cuda", _plain(1, 4096), host=True),
            Benchmark("8x4096 +bwd host", "cuda", _plain(8, 4096), backward=True, host=True),
            *_rows("cpu", 4096, 4096, hot=True),
            Benchmark("4096x4096 out=", "cpu", _with_out, 2 * 4096 * 4096 * 2),
            Benchmark("1x4096 host", "cpu", _plain(1, 4096), host=True),
        ],
        eager=_eager,
        peers=[Peer("liger", _liger), Peer("flashinfer", _flashinfer, backward=False)],
    ),
    "add_rms_norm": Suite(
        cases=[
            Case("llama", _added(2, 9, 576)),
            Case("odd width", _added(11, 67, weight_offset=1.0), FLOAT32 + FLOAT16),
            Case("float32 residual", _added(6, 256, residual=torch.float32), HALVES),
            Case("bfloat16 residual", _added(6, 40, residual=torch.bfloat16), FLOAT32 + FLOAT16),
            Case("no weight", lambda make: call(make.randn(7, 96), make.randn(96, 7).T), BFLOAT16),
            Case("empty batch", _added(0, 64), BFLOAT16),
            Case("20000 columns", _added(2, 20000), FLOAT16),
            Case("split row", _added(1, 140001), FLOAT16),
            Case("streamed", _added(2100, 4096), BFLOAT16, "large"),
            Case("10000 columns", _added(300, 10000), FLOAT32 + BFLOAT16, "large"),
            Case("over 2 GiB", _added(600000, 2048), BFLOAT16, "huge"),
        ],
        benchmarks=[*_rows("cuda", 32768, 2048, added=True), *_rows("cpu", 4096, 4096, added=True)],
        eager=_eager_added,
        peers=[Peer("liger", _liger_added)],
    ),
}
