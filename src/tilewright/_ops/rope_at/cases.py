"""Sample inputs and benchmarks for rope_at."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Arguments, Benchmark, Case, Inputs, Peer, Suite, call


def _tokens(tokens: int, q_heads: int, k_heads: int, size: int, **options: Any) -> Callable[[Inputs], Arguments]:
    return lambda make: call(
        make.randn(tokens, q_heads, size),
        make.randn(tokens, k_heads, size),
        make.randint(1_000_000, tokens, dtype=torch.int32),
        **options,
    )


def _fused_projection(make: Inputs) -> Arguments:
    qkv = make.randn(5, 8, 64)
    return call(qkv[:, :4], qkv[:, 4:6], make.randint(4000, 10)[::2] - 2000)


def _only_keys(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    return function(*args, **kwargs)[1]


def _flashinfer() -> Callable[..., Any]:
    from flashinfer.rope import apply_rope_pos_ids

    return apply_rope_pos_ids


SUITES = {
    "rope_at": Suite(
        cases=[
            Case("llama", _tokens(7, 9, 3, 64)),
            Case("llama 3.1", _tokens(5, 9, 3, 64, theta=5e5, scale=8.0, llama3=(1.0, 4.0, 8192)), FLOAT32),
            Case("interleaved part", _tokens(5, 3, 1, 50, rotary_dim=20, interleaved=True, scale=2.5), FLOAT32),
            Case("odd half", _tokens(3, 2, 2, 83, rotary_dim=42), FLOAT16),
            Case("fused projection", _fused_projection, BFLOAT16),
            Case("only keys used", _tokens(3, 9, 3, 64), BFLOAT16, adapter=_only_keys),
            Case("no tokens", _tokens(0, 9, 3, 64), BFLOAT16),
            Case("70000 tokens", _tokens(70000, 1, 1, 4), BFLOAT16, "large"),
            Case("over 2 GiB", _tokens(600000, 32, 8, 128), BFLOAT16, "huge"),
        ],
        benchmarks=[
            Benchmark("16384x(32+8)x128", "cuda", _tokens(16384, 32, 8, 128), 4 * 16384 * 40 * 128),
            Benchmark("4096x(32+8)x128", "cpu", _tokens(4096, 32, 8, 128), 4 * 4096 * 40 * 128),
        ],
        peers=[Peer("flashinfer", _flashinfer, backward=False)],
    )
}
