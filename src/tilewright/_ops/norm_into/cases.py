"""Sample inputs and benchmarks for the norms for serving."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._testing.comparison import nearest_float8
from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Arguments, Benchmark, Case, Inputs, Suite, call

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def _rows(
    *shape: int, out: torch.dtype | None = None, added: torch.dtype | bool = False, layer: bool = False, **options: Any
) -> Callable[[Inputs], Arguments]:
    """In place without `out`, and otherwise with a scale in a tensor. `added` may be the residual's dtype."""

    def arguments(make: Inputs) -> Arguments:
        x = make.randn(*shape, mean=3.0 if layer else 0.0, grad=False)
        parameters = torch.float32 if layer else None
        weight = make.randn(shape[-1], mean=1.0, scale=0.3, dtype=parameters, grad=False)
        more: dict[str, Any] = {}
        if added:
            more["residual"] = make.randn(*shape, dtype=None if added is True else added, grad=False)
        if layer:
            more |= {"bias": make.randn(shape[-1], dtype=parameters, grad=False), "centered": True}
        if out:
            more["scale"] = make.tensor([0.012], dtype=torch.float32, grad=False)  # a few values saturate E4M3
        return call(x, make.randn(*shape, dtype=out, grad=False) if out else x, weight, 1e-6, **more | options)

    return arguments


def _on_copies(
    function: Callable[..., Any], x: Tensor, out: Tensor, *args: Any, gap: int = 0, **kwargs: Any
) -> list[Tensor]:
    """The copies have `gap` elements before each row."""

    def copy(tensor: Tensor) -> Tensor:
        return tensor.new_empty((*tensor.shape[:-1], gap + tensor.shape[-1]))[..., gap:].copy_(tensor)

    written = [copy(out)]
    if "residual" in kwargs:
        written.append(copy(kwargs["residual"]))
        kwargs["residual"] = written[1]
    function(written[0] if x is out else x, written[0], *args, **kwargs)
    return written


def _case(name: str, arguments: Callable[[Inputs], Arguments], dtypes: Any, size: Any = "small") -> Case:
    return Case(name, arguments, dtypes, size, _on_copies)


SUITES = {
    "norm_into": Suite(
        cases=[
            _case("added, to float8", _rows(9, 576, out=E4M3, added=True), BFLOAT16),
            _case("added in place", _rows(2, 9, 576, added=True), BFLOAT16 + FLOAT32),
            _case("gemma with gaps", _rows(5, 64, added=torch.float32, weight_offset=1.0, gap=8), FLOAT16),
            _case("unaligned rows", _rows(5, 64, added=True, gap=3), BFLOAT16),
            _case("odd width, to E5M2", _rows(37, 67, out=E5M2, scale=3.0), FLOAT16),
            _case("layer norm", _rows(5, 3000, out=E4M3, layer=True), BFLOAT16),
            _case("wide layer norm", _rows(2, 20001, out=E5M2, layer=True), FLOAT32),
            _case("wide in place", _rows(2, 20000, added=True), BFLOAT16),
            _case("empty batch", _rows(0, 64, out=E4M3), BFLOAT16),
            _case("7168 columns", _rows(300, 7168, out=E4M3, added=True), BFLOAT16 + FLOAT32, "large"),
            _case("16384 columns", _rows(40, 16384, out=E4M3, added=True, layer=True), BFLOAT16, "large"),
            _case("70000 rows", _rows(70000, 24, added=True), FLOAT16, "large"),
            _case("over 2 GiB", _rows(600000, 4096, out=E4M3, added=True), BFLOAT16, "huge"),
        ],
        benchmarks=[
            Benchmark("32768x4096 to float8", "cuda", _rows(32768, 4096, out=E4M3), 3 * 32768 * 4096),
            Benchmark("4096x4096 to float8", "cpu", _rows(4096, 4096, out=E4M3), 3 * 4096 * 4096),
        ],
        compare=nearest_float8,
    )
}
