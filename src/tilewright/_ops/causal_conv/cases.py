"""Sample inputs and benchmarks for the causal convolution."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.causal_conv import reference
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


def _conv(
    batch: int,
    tokens: int,
    channels: int,
    width: int = 4,
    *,
    bias: bool = False,
    states: bool = False,
    bounds: Sequence[int] | None = None,
    bounds_dtype: torch.dtype = torch.int32,
    parameters: torch.dtype | None = None,
    state_dtype: torch.dtype | None = None,
    learns: bool = True,
    **options: Any,
) -> Callable[[Inputs], Arguments]:
    def arguments(make: Inputs) -> Arguments:
        x, more = make.randn(batch, tokens, channels), {"activation": "silu", **options}
        weight = make.randn(channels, width, scale=width**-0.5, dtype=parameters, grad=learns)
        biases = make.randn(channels, dtype=parameters, grad=learns) if bias else None
        if states:
            sequences = batch if bounds is None else len(bounds) - 1
            state = make.randn(sequences, width - 1, channels, dtype=state_dtype)
            more = {"initial_state": state, "return_state": True, **more}
        if bounds is not None:
            more["cu_seqlens"] = make.tensor(bounds, dtype=bounds_dtype)
        return call(x, weight, biases, **more)

    return arguments


def _packed(lengths: Sequence[int], channels: int, width: int = 4, **options: Any) -> Callable[[Inputs], Arguments]:
    return _conv(1, sum(lengths), channels, width, bounds=[0, *accumulate(lengths)], **options)


def _documents(tokens: int, count: int) -> list[int]:
    """Uneven lengths that add up to `tokens`."""
    shares = [1 + index * 37 % 23 for index in range(count)]
    lengths = [share * tokens // sum(shares) for share in shares]
    return [tokens - sum(lengths[1:]), *lengths[1:]]


def _sliced(batch: int, tokens: int, channels: int, before: int, after: int) -> Callable[[Inputs], Arguments]:
    """Columns of a wider projection, and the weight of an `nn.Conv1d`."""
    return lambda make: call(
        make.randn(batch, tokens, before + channels + after)[..., before : before + channels],
        make.randn(channels, 1, 4, scale=0.5)[:, 0],
        activation="silu",
    )


def _channels_first(make: Inputs) -> Arguments:
    x, weight, state = make.randn(2, 24, 11).mT, make.randn(3, 24).T, make.randn(2, 24, 3)[..., 1:].mT
    return call(x, weight, make.randn(48)[::2], initial_state=state, return_state=True)


def _eager(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Any:
    """transformers' way, where that has one."""
    if options.keys() != {"activation"} or weight.dtype != x.dtype or not x.numel():
        return reference.causal_conv1d(x, weight, bias, **options)
    y = F.conv1d(x.mT, weight[:, None], bias, padding=weight.shape[1] - 1, groups=x.shape[2])[..., : x.shape[1]]
    return (F.silu(y) if options["activation"] else y).mT


def _fla() -> Callable[..., Any]:
    from fla.modules.causal_conv1d import causal_conv1d

    return lambda x, weight, bias=None, **options: causal_conv1d(x, weight, bias, backend="triton", **options)[0]


def _rows(device: Any, batch: int, tokens: int, channels: int, documents: int = 0) -> list[Benchmark]:
    name, arguments = f"{batch}x{tokens}x{channels}", _conv(batch, tokens, channels)
    if documents:
        name, arguments = f"{name} in {documents} sequences", _packed(_documents(tokens, documents), channels)
    size = batch * tokens * channels * 2
    return [
        Benchmark(name, device, arguments, 2 * size),
        Benchmark(f"{name} +bwd", device, arguments, 5 * size, backward=True),
    ]


def _decoding(device: Any) -> Benchmark:
    return Benchmark("1x1x8192 host", device, _conv(1, 1, 8192, states=True), host=True, without=("fla",))


SUITES = {
    "causal_conv1d": Suite(
        cases=[
            Case("documents with states", _packed([5, 1, 70], 48, bias=True, states=True)),
            Case("qwen", _conv(2, 37, 128), BFLOAT16),
            Case("documents", _packed([5, 1, 70, 0, 2, 3, 41], 64), BFLOAT16),
            Case("frozen weight", _packed([9, 30], 64, learns=False), BFLOAT16),
            Case("sliced", _sliced(2, 19, 64, 8, 24), BFLOAT16),
            Case("unaligned slice", _sliced(2, 9, 64, 3, 0), FLOAT16),
            Case("channels first", _channels_first, FLOAT32),
            Case("odd channels", _conv(2, 21, 67, 3, bias=True, activation=None), FLOAT32 + FLOAT16),
            Case("float32 parameters", _conv(1, 20, 40, bias=True, parameters=torch.float32), HALVES),
            Case("float32 state", _conv(2, 2, 40, states=True, state_dtype=torch.float32), BFLOAT16),
            Case("decoding", _conv(3, 1, 72, bias=True, states=True), BFLOAT16),
            Case("only the first state", _conv(2, 9, 16, 2, states=True, return_state=False), FLOAT32),
            Case("only the last state", _conv(2, 2, 16, return_state=True), FLOAT32),
            Case("width 1", _packed([4, 7], 16, 1, bias=True, states=True), FLOAT32),
            Case("width 7", _packed([3, 30, 0, 8], 16, 7, bias=True, states=True), FLOAT32),
            Case("width 19", _packed([3, 45, 0, 20], 10, 19, bias=True, states=True), FLOAT32),
            Case(
                "tokens in no sequence",
                _conv(1, 90, 16, bias=True, states=True, bounds=[37, 37, 39, 51, 51], bounds_dtype=torch.int64),
                FLOAT32,
            ),
            Case("no sequences", _conv(1, 6, 16, bias=True, states=True, bounds=[2]), FLOAT32),
            Case("no tokens", _conv(2, 0, 16, bias=True, states=True), FLOAT32),
            Case("empty batch", _conv(0, 5, 16), BFLOAT16),
            Case("no channels", _conv(2, 5, 0), FLOAT32),
            Case("width 32", _packed([3, 300, 0, 20], 130, 32, bias=True, states=True), BFLOAT16, "large"),
            Case("long", _conv(2, 600, 530, bias=True, states=True), FLOAT32 + BFLOAT16, "large"),
            Case("streamed", _sliced(2, 515, 4096, 0, 64), FLOAT32, "large"),
            Case("many documents", _packed(_documents(3000, 600), 72, states=True), BFLOAT16, "large"),
            Case("long documents", _packed(_documents(2000, 3), 264), BFLOAT16, "large"),
            Case("70000 sequences", _conv(70000, 1, 8, 2), FLOAT32, "large"),
            Case("over 2 GiB", _conv(1, 270000, 8192), BFLOAT16, "huge"),
        ],
        benchmarks=[
            *_rows("cuda", 8, 2048, 6144),
            *_rows("cuda", 4, 4096, 8192),
            *_rows("cuda", 1, 16384, 8192, 40),
            _decoding("cuda"),
            *_rows("cpu", 2, 1024, 6144),
            *_rows("cpu", 1, 2048, 6144, 9),
            _decoding("cpu"),
        ],
        eager=_eager,
        peers=[Peer("fla", _fla)],
    ),
}
