"""Sample inputs and benchmarks for RoPE for serving."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.rope_into.indices import Paging
from tilewright._runtime.layout import ceil_div
from tilewright._testing.comparison import nearest_float8
from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Arguments, Benchmark, Case, Inputs, Suite, call

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def _paging(make: Inputs, tokens: int, page_size: int) -> tuple[Paging, int]:
    """Two requests in shuffled pages, with the second token skipped; and the number of pages."""
    token, each = torch.arange(tokens, device=make.device), ceil_div(tokens // 2 + 4, page_size)
    indices = (token % 2).where(token != 1, -1), token // 2 + 3, make.noise(2 * each).argsort(), [0, each, 2 * each]
    return Paging(*(make.tensor(x, dtype=torch.int32) for x in indices)), 2 * each


def _tokens(
    tokens: int,
    heads: tuple[int, int],
    features: Sequence[int],
    out: torch.dtype | None,
    page_size: int = 0,
    **options: Any,
) -> Callable[[Inputs], Arguments]:
    """`features` has the rotated width, that of the rest of a head, and maybe the values'. In place without `out`."""

    def arguments(make: Inputs) -> Arguments:
        q = make.randn(tokens, heads[0], sum(features[:2]), grad=False).split(features[:2], 2)
        kv = make.randn(tokens, heads[1], sum(features), grad=False).split(features, 2)
        table, pos_ids = make.rand(50, features[0], dtype=torch.float32, grad=False), make.randint(50, tokens)
        if not out:
            return call(table, pos_ids, q, kv, q, kv, **options)
        paging, pages = _paging(make, tokens, page_size) if page_size else (None, 0)
        slots = (pages, page_size) if paging else (tokens,)
        q_out = [make.randn(*x.shape, dtype=out, grad=False) for x in q]
        kv_out = [make.randn(*slots, *x.shape[1:], dtype=out, grad=False) for x in kv]
        return call(
            table, pos_ids, q, kv, q_out, kv_out, paging=paging, **{"q_scale": 200.0, "kv_scale": 0.3} | options
        )

    return arguments


def _on_copies(
    function: Callable[..., Any],
    table: Tensor,
    pos_ids: Tensor,
    q: Any,
    kv: Any,
    q_out: Any,
    kv_out: Any,
    **kwargs: Any,
) -> Any:
    copies = [x.clone() for x in q_out], [x.clone() for x in kv_out]
    function(table, pos_ids, *(copies if q is q_out else (q, kv)), *copies, **kwargs)
    return copies


def _case(name: str, arguments: Callable[[Inputs], Arguments], dtypes: Any, size: Any = "small") -> Case:
    return Case(name, arguments, dtypes, size, _on_copies)


def _append(device: Any, tokens: int) -> Benchmark:
    arguments = _tokens(tokens, (32, 8), (128, 0, 128), E4M3, 16)
    return Benchmark(f"{tokens}x(32+8+8)x128 to float8 pages", device, arguments, 3 * tokens * 48 * 128)


SUITES = {
    "rope_into": Suite(
        cases=[
            _case("to float8", _tokens(3, (9, 2), (64, 32), E4M3), BFLOAT16),
            _case("to float8 pages", _tokens(5, (9, 2), (128, 0, 128), E4M3, 4), BFLOAT16),
            _case("latent pages", _tokens(3, (3, 1), (64, 512), E5M2, 1, interleaved=True), FLOAT16),
            _case("odd sizes", _tokens(3, (2, 3), (42, 5, 1100), E4M3, 3), FLOAT32),
            _case("in place", _tokens(3, (9, 2), (64, 0), None), BFLOAT16),
            _case("interleaved in place", _tokens(3, (3, 1), (22, 7), None, interleaved=True), FLOAT32),
            _case("no tokens", _tokens(0, (9, 2), (64, 32), E4M3), BFLOAT16),
            _case("70000 tokens", _tokens(70000, (1, 1), (4, 0, 4), E4M3, 16), BFLOAT16, "large"),
            _case("over 2 GiB", _tokens(600000, (32, 8), (128, 0, 128), E4M3, 16), BFLOAT16, "huge"),
        ],
        benchmarks=[_append("cuda", 16384), _append("cpu", 4096)],
        compare=nearest_float8,
    )
}
