"""Sample inputs and benchmarks for the gated delta rule."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.gated_delta import peers
from tilewright._testing.comparison import rounded_intermediates
from tilewright._testing.suite import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    HALVES,
    Arguments,
    Benchmark,
    Case,
    Inputs,
    Suite,
    call,
)


class Shape(NamedTuple):
    batch: int
    tokens: int
    key_heads: int = 1
    heads: int = 1
    key_width: int = 32
    width: int = 32


def mixed_decay(noise: Tensor) -> Tensor:
    """Memories of a few tokens to a few hundred."""
    return -(1.5 * noise - 4).exp()


def sample(
    shape: Shape,
    *,
    bounds: Sequence[int] = (),
    state: bool = False,
    normalize: bool = True,
    decay: Callable[[Tensor], Tensor] = mixed_decay,
    strength: Callable[[Tensor], Tensor] = torch.sigmoid,
    spread: float | None = None,
    grad: bool = True,
    **options: Any,
) -> Callable[[Inputs], Arguments]:
    """`decay` and `strength` make g and beta from noise. With `spread`, keys differ only by that much."""
    batch, tokens, key_heads, heads, key_width, width = shape

    def arguments(make: Inputs) -> Arguments:
        keys = make.noise(batch, tokens, key_heads, key_width)
        keys = keys if spread is None else make.noise(key_heads, key_width) + spread * keys
        q = make.randn(*keys.shape, grad=grad)
        k = make.tensor(keys if normalize else 0.9 * F.normalize(keys, dim=-1), grad=grad)
        v = make.randn(batch, tokens, heads, width, grad=grad)
        g = make.tensor(decay(make.noise(batch, tokens, heads)), dtype=torch.float32, grad=grad)
        beta = make.tensor(strength(make.noise(batch, tokens, heads)), grad=grad)
        more = {"cu_seqlens": make.tensor(bounds, dtype=torch.int32)} if bounds else {}
        if state:
            states = len(bounds) - 1 if bounds else batch
            more["initial_state"] = make.randn(states, heads, key_width, width, dtype=torch.float32, grad=grad)
        return call(q, k, v, g, beta, return_state=state, normalize_qk=normalize, **more, **options)

    return arguments


def _from_one_projection(make: Inputs) -> Arguments:
    q, k, v = (x.unflatten(2, (-1, 32)) for x in make.randn(2, 40, 144)[..., 1:129].split([32, 32, 64], 2))
    g, beta = (
        make.tensor(mixed_decay(make.noise(2, 2, 40)), dtype=torch.float32).mT,
        make.rand(1, 40, 1).expand(2, 40, 2),
    )
    return call(q, k, v, g, beta, normalize_qk=True, scale=0.5)


def resets(noise: Tensor) -> Tensor:
    """Weak decay, but for a few tokens that forget everything."""
    return torch.where(noise > 1.6, -torch.inf, torch.where(noise < -1.6, -1e4, -0.01 * noise.abs()))


def _packed(lengths: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]


_QWEN = Shape(2, 300, 2, 4, 128, 128)
_CASES = [
    Case("states", sample(Shape(2, 5, 1, 2), state=True)),
    Case("chunks", sample(Shape(1, 135), normalize=False)),
    Case("part of a tile", sample(Shape(1, 70, 1, 1, 48, 48)), BFLOAT16),
    Case("packed", sample(Shape(1, 82, 1, 2), bounds=[2, 7, 8, 8, 78], state=True), (torch.float32, torch.bfloat16)),
    Case("one token", sample(Shape(3, 1, 2, 4), state=True, grad=False)),
    Case("packed tokens", sample(Shape(1, 5), bounds=[0, 1, 1, 4], state=True, grad=False), BFLOAT16),
    Case("prompt", sample(Shape(1, 70), state=True, grad=False), FLOAT16),
    Case("odd widths", sample(Shape(1, 37, 2, 2, 13, 7), state=True), (torch.float32, torch.float16)),
    Case("one projection", _from_one_projection, BFLOAT16),
    Case("strong decay", sample(Shape(1, 70), decay=lambda noise: noise - 20), BFLOAT16),
    Case("resets", sample(Shape(1, 70), decay=resets, state=True), BFLOAT16),
    Case("no tokens", sample(Shape(2, 0), state=True), BFLOAT16),
    Case("no rows", sample(Shape(0, 4), state=True), BFLOAT16),
    Case("no sequences", sample(Shape(1, 4), bounds=[2], state=True), BFLOAT16),
    Case("no keys", sample(Shape(1, 4, key_width=0), state=True), FLOAT32),
    Case("no values", sample(Shape(1, 4, width=0), state=True), FLOAT32),
    Case("heads of 128", sample(_QWEN, state=True), size="large"),
    Case("heads of 128, packed", sample(_QWEN._replace(batch=1), bounds=_packed([64, 1, 170, 65])), BFLOAT16, "large"),
    Case("heads of 128, decoding", sample(_QWEN._replace(tokens=1), state=True, grad=False), BFLOAT16, "large"),
    Case("heads of 64", sample(Shape(2, 200, 2, 2, 64, 64)), BFLOAT16, "large"),
    Case("heads of 256", sample(Shape(1, 100, 1, 1, 256, 256)), (torch.float32, torch.bfloat16), "large"),
    Case("many heads", sample(Shape(6, 70, 8, 32, 128, 128)), BFLOAT16, "large"),
    Case(
        "nearly equal keys",
        sample(_QWEN, decay=torch.zeros_like, strength=lambda noise: (noise + 5).sigmoid(), spread=0.05, state=True),
        HALVES,
        "large",
    ),
    Case("over 2 GiB", sample(Shape(1, 600000, 16, 32, 128, 128)), BFLOAT16, "huge"),
]


def _rows(device: Any, shape: Shape, lengths: Sequence[int] = (), **row: Any) -> list[Benchmark]:
    batch, tokens, key_heads, heads, key_width, width = shape
    dtype = row.get("dtype", torch.bfloat16)
    name = f"{batch}x{tokens}x{key_heads}/{heads}x{width}{' packed' * bool(lengths)}{' fp32' * (dtype.itemsize == 4)}"
    keys, values = (batch * tokens * size * dtype.itemsize for size in (key_heads * key_width, heads * width))
    flops = 6 * batch * tokens * heads * key_width * width
    arguments = sample(shape, bounds=_packed(lengths) if lengths else ())
    row["without"] = ("compile",)  # it unrolls the loop over chunks, for minutes
    return [
        Benchmark(name, device, arguments, 2 * keys + 2 * values, flops, **row),
        Benchmark(f"{name} +bwd", device, arguments, 6 * keys + 5 * values, 3 * flops, backward=True, **row),
    ]


def _decoding(device: Any, batch: int) -> Benchmark:
    arguments = sample(Shape(batch, 1, 16, 32, 128, 128), state=True, grad=False)
    return Benchmark(f"decode {batch}x16/32x128", device, arguments, batch * 32 * 128 * 128 * 8, without=("compile",))


_CHATS = [311, 1204, 97, 640, 455, 2048, 730, 188, 903, 520, 366, 730]
_BENCHMARKS = [
    *_rows("cuda", Shape(2, 2048, 16, 16, 128, 128)),
    *_rows("cuda", Shape(8, 2048, 16, 32, 128, 128)),
    *_rows("cuda", Shape(1, 16384, 16, 32, 128, 128)),
    *_rows("cuda", Shape(1, sum(_CHATS), 16, 32, 128, 128), _CHATS),
    *_rows("cuda", Shape(8, 2048, 16, 16, 64, 64)),
    _decoding("cuda", 64),
    *_rows("cpu", Shape(1, 2048, 16, 16, 128, 128), dtype=torch.float32, hot=True),
    *_rows("cpu", Shape(2, 512, 16, 32, 128, 128)),
    _decoding("cpu", 8),
]

_AT_THE_LIMIT = 192, "twice the threads measured 45% slower or more on an H100"
ALLOWED_SPILLS = {
    ("sm90", "gpu_solve.tw_gated_delta_solve"): (192, "a third program on each core is 21% faster on an H100"),
    ("sm90", "gpu_gradients.tw_gated_delta_value_gradients"): _AT_THE_LIMIT,
    ("sm90", "gpu_gradients.tw_gated_delta_key_gradients"): _AT_THE_LIMIT,
}

SUITES = {"gated_delta_rule": Suite(_CASES, _BENCHMARKS, peers.chunked, peers.PEERS, rounded_intermediates)}
