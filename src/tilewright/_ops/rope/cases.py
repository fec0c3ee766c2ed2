"""Sample inputs and benchmarks for rotary embedding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.rope.reference import quarter_turn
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


def _arguments(
    shape: tuple[int, int, int, int],
    k_heads: int,
    *,
    rotary: int | None = None,
    tables: int = 1,
    table_dtype: torch.dtype | None = None,
    projected: bool = True,
    paired: bool = False,
    **options: Any,
) -> Callable[[Inputs], Arguments]:
    """`projected` lays q and k out as a linear layer leaves them. Unless `paired`, no two table entries are alike."""
    batch, q_heads, length, size = shape

    def arguments(make: Inputs) -> Arguments:
        q, k = (
            make.randn(batch, length, heads, size).transpose(1, 2)
            if projected
            else make.randn(batch, heads, length, size)
            for heads in (q_heads, k_heads)
        )
        angles = 3 * make.noise(tables, length, size if rotary is None else rotary)
        if paired:
            angles = angles[..., : size // 2].repeat(1, 1, 2)
        cos, sin = (make.tensor(table, dtype=table_dtype, grad=False) for table in (angles.cos(), angles.sin()))
        return call(q, k, cos, sin, **options)

    return arguments


def _sliced(make: Inputs) -> Arguments:
    qkv = make.randn(2, 5, 6, 17)[..., 1:].transpose(1, 2)
    cos, sin = make.rand(1, 16, 5, grad=False).transpose(1, 2), make.rand(1, 5, 20, grad=False)[..., 3:19]
    return call(qkv[:, :3], qkv[:1, 3:4].expand(2, 2, 5, 16), cos, sin)


def _eager(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        turning = x[..., : cos.shape[-1]]
        turned = (turning * cos.unsqueeze(1) + quarter_turn(turning, interleaved) * sin.unsqueeze(1)).to(x.dtype)
        return turned if cos.shape[-1] == x.shape[-1] else torch.cat((turned, x[..., cos.shape[-1] :]), -1)

    return rotate(q), rotate(k)


def _liger() -> Callable[..., Any]:
    from liger_kernel.ops.rope import LigerRopeFunction

    return LigerRopeFunction.apply


_BYTES = 2 * 128 * 2 * (32 + 8 + 1)  # a token: each head read and written, and the two tables

SUITES = {
    "rope": Suite(
        cases=[
            Case("llama", _arguments((2, 6, 5, 64), 2, paired=True)),
            Case("a table a batch", _arguments((2, 3, 19, 32), 3, tables=2, projected=False), FLOAT32),
            Case("interleaved", _arguments((2, 3, 4, 48), 1, interleaved=True), FLOAT32 + BFLOAT16),
            Case("partial", _arguments((1, 3, 4, 81), 2, rotary=20), FLOAT16),
            Case("partial interleaved", _arguments((1, 2, 3, 16), 2, rotary=6, interleaved=True), FLOAT16),
            Case("float32 tables", _arguments((1, 40, 2, 128), 8, table_dtype=torch.float32), HALVES),
            Case("sliced", _sliced, FLOAT32),
            Case("no tokens", _arguments((2, 3, 0, 16), 1), FLOAT32),
            Case("streamed", _arguments((1, 32, 2100, 128), 8), BFLOAT16, "large"),
            Case("70000 tokens", _arguments((2, 2, 35000, 8), 1), FLOAT32, "large"),
            Case("over 2 GiB", _arguments((8, 32, 70000, 128), 8), BFLOAT16, "huge"),
        ],
        benchmarks=[
            Benchmark("32+8 heads, 16384x128", "cuda", _arguments((1, 32, 16384, 128), 8, paired=True), 16384 * _BYTES),
            Benchmark(
                "32+8 heads, 4096x128", "cpu", _arguments((1, 32, 4096, 128), 8, paired=True), 4096 * _BYTES, hot=True
            ),
        ],
        eager=_eager,
        peers=[Peer("liger", _liger)],
    )
}
