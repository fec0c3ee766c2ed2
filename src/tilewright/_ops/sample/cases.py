"""Sample inputs and benchmarks for the choice of tokens."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._ops.sample.records import Options, Replies, Sampling
from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Arguments, Benchmark, Case, Inputs, Peer, Suite, call

_Make = Callable[[Inputs], Arguments]
_LLAMA = 128256


class _Rows(NamedTuple):
    tokens: Tensor
    positions: Tensor
    lengths: Tensor
    slots: Tensor


def _logits(make: Inputs, rows: int, vocabulary: int, scale: float = 2.0) -> Tensor:
    return make.randn(rows, vocabulary, scale=scale, grad=False)


def _awkward(make: Inputs, vocabulary: int) -> Tensor:
    """Rows of ties, of NaN, with an infinity, of -inf, mostly masked, of two values far apart, and of signed zeros."""
    x = make.noise(7, vocabulary).round()
    x[1], x[2, vocabulary // 2], x[3] = math.nan, math.inf, -math.inf
    x[4, 3:] = -math.inf
    x[5] = torch.where(x[5] > 2, 1000.0, -60000.0)
    x[6] *= 0.0
    return make.tensor(x, grad=False)


def _probabilities(make: Inputs, *shape: int) -> Tensor:
    return make.tensor(make.noise(*shape).softmax(-1), grad=False)


def _seeds(make: Inputs, *shape: int) -> Tensor:
    return make.randint(2**62, *shape, 2)


def _seeded(function: Callable[..., Tensor], logits: Tensor, **options: Any) -> Tensor:
    generator = None if logits.is_meta else torch.Generator(logits.device).manual_seed(7)
    return function(logits, generator=generator, **options)


def _plain(rows: int, vocabulary: int, scale: float = 2.0, **options: Any) -> _Make:
    return lambda make: call(_logits(make, rows, vocabulary, scale), **options)


def _each_row_its_own(make: Inputs) -> Arguments:
    reals = {"temperature": [0, 1, 0.5, 2, 1], "top_p": [0.5, 1, 0.9, 0.8, 0], "min_p": [0, 0.1, 0, 0.01, 0]}
    options = {name: make.tensor(values, dtype=torch.float32, grad=False) for name, values in reals.items()}
    logits = _logits(make, 5, 2 * 333)[:, 1::2]
    return call(logits, top_k=make.tensor([3, 0, 9999, 70, 2], dtype=torch.int64), **options)


def _sample_case(name: str, arguments: _Make, dtypes: Any = BFLOAT16, size: Any = "small") -> Case:
    return Case(name, arguments, dtypes, size, _seeded)


def _transformers() -> Callable[..., Tensor]:
    from transformers import generation

    def sample(logits: Tensor, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0) -> Tensor:
        scores = logits.float()
        if not temperature:
            return scores.argmax(-1)
        warpers: list[Any] = [generation.TemperatureLogitsWarper(temperature)] if temperature != 1 else []
        warpers += [generation.TopKLogitsWarper(top_k)] if top_k else []
        warpers += [generation.TopPLogitsWarper(top_p)] if top_p < 1 else []
        for warper in warpers:
            scores = warper(None, scores)
        return torch.multinomial(scores.softmax(-1), 1)[:, 0]

    return sample


def _eager_sample(logits: Tensor, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, **_: Any) -> Tensor:
    """The usual float32 sort, for the benchmarks. Tokens are held to the reference's alone."""
    if any(isinstance(option, Tensor) for option in (temperature, top_k, top_p)) or not temperature:
        return logits.argmax(-1)
    scores = logits.float() / temperature
    if top_k:
        scores = scores.masked_fill(scores < scores.topk(min(top_k, scores.shape[1])).values[:, -1:], -math.inf)
    if top_p < 1:
        ascending, order = scores.sort()
        dropped = ascending.softmax(-1).cumsum(-1) <= 1 - top_p
        scores = scores.masked_fill(dropped.scatter(1, order, dropped), -math.inf)
    weights = scores.softmax(-1)
    return (weights / torch.empty_like(weights).exponential_()).argmax(-1)


def _choice_alone(logits: Tensor, rows: _Rows, replies: Replies, sampling: Sampling) -> Tensor:
    return _eager_sample(logits, **sampling._asdict())


def _step(logits: Callable[[Inputs], Tensor], sampling: Sampling, *, scores: bool = True, ends: int = 3) -> _Make:
    """Row 2 is idle, the rows are in the reverse of the sequences' order, and the best of row 0 is an end token."""

    def arguments(make: Inputs) -> Arguments:
        x = logits(make)
        batch, vocabulary = x.shape
        places = torch.arange(batch)

        def int32(values: Tensor) -> Tensor:
            return make.tensor(values, dtype=torch.int32)

        lengths = (places + 5).masked_fill(places == 2, -1)
        rows = _Rows(make.randint(vocabulary, batch), int32(places + 9), int32(lengths), int32(batch - places))
        sequences = torch.arange(batch + 1)
        end_tokens = torch.cat([x[:1].argmax(1), make.randint(vocabulary, ends)])[:ends]
        end_tokens[2:3] = -1
        seen = make.tensor(make.noise(batch + 1, vocabulary) > 0.5, dtype=torch.bool)
        replies = Replies(
            tokens=make.randint(vocabulary, batch + 1, 3),
            counts=int32(sequences % 5),
            minimums=int32(sequences % 5 + (sequences == batch)),
            limits=int32(sequences % 5 + 2 + sequences % 2),
            end_tokens=end_tokens,
            seed=_seeds(make),
            seen=seen if sampling.repetition_penalty != 1 else None,
        )
        return call(x, rows, replies, sampling, scores=scores)

    return arguments


def _two_steps(
    function: Callable[..., None], logits: Tensor, rows: _Rows, replies: Replies, sampling: Sampling, scores: bool
) -> tuple[Any, ...]:
    rows = _Rows(*(tensor.clone() for tensor in rows))
    replies = Replies._make(tensor if tensor is None else tensor.clone() for tensor in replies)
    written = torch.zeros(logits.shape, device=logits.device) if scores else None
    for _ in range(2):
        function(logits, rows, replies, sampling, written)
    return rows, replies.tokens, replies.counts, replies.seen, written


def _step_case(name: str, arguments: _Make, dtypes: Any = BFLOAT16, size: Any = "small") -> Case:
    return Case(name, arguments, dtypes, size, _two_steps)


def _of(rows: int, vocabulary: int, scale: float = 2.0) -> Callable[[Inputs], Tensor]:
    return lambda make: _logits(make, rows, vocabulary, scale)


def _endless(batch: int, sampling: Sampling) -> _Make:
    def arguments(make: Inputs) -> Arguments:
        (logits, rows, replies, _), _ = _step(_of(batch, _LLAMA), sampling, ends=0)(make)
        rows.lengths.zero_()
        replies.limits.fill_(2**31 - 1)
        return call(logits, rows, replies, sampling)

    return arguments


def _drawn_by_index(make: Inputs) -> Arguments:
    options = Options(top_k=20, top_p=0.4, probabilities=True, keeps_ties=True, joint=True)
    return call(_probabilities(make, 2, 300), _seeds(make, 5), options, make.randint(2, 5, dtype=torch.int32))


def _described(logits: Callable[[Inputs], Tensor], form: str, **options: Any) -> _Make:
    return lambda make: call(logits(make), Options(**options), form)


def _picked(make: Inputs) -> Arguments:
    tokens = make.tensor([[0, 4199, -1], [4200, 17, 17]], dtype=torch.int64)
    return call(_logits(make, 2, 4200), Options(temperature=0.7, softcap=3.0), "logarithms", torch.float32, tokens)


def _chains(rows: int, length: int, vocabulary: int, *, own_seeds: bool = False) -> _Make:
    """The models agree on row 0, so all of it stands."""

    def arguments(make: Inputs) -> Arguments:
        target = make.noise(rows, length + 1, vocabulary)
        draft = target[:, :length] + make.noise(rows, length, vocabulary) * 0.5
        draft[:1] = target[:1, :length]
        models = (make.tensor(logits.softmax(-1), grad=False) for logits in (target, draft))
        seeds = _seeds(make, rows) if own_seeds else _seeds(make)
        return call(*models, make.randint(vocabulary, rows, length, dtype=torch.int32), seeds)

    return arguments


def _no_excess(make: Inputs) -> Arguments:
    """The first token is padding, and the second one that neither model would draw."""
    probs = make.noise(2, 2, 50).softmax(-1)
    probs[..., 0] = 0
    models = (make.tensor(part, grad=False) for part in (probs, probs[:, :1]))
    return call(*models, make.tensor([[-1], [0]], dtype=torch.int32), _seeds(make))


_FILTERS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0.0},
    "unfiltered": {},
    "top-k, top-p": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    "top-p": {"top_p": 0.9},
}
_SIZES: tuple[tuple[Any, int], ...] = (("cuda", 1), ("cuda", 32), ("cpu", 1))

SUITES = {
    "sample": Suite(
        cases=[
            Case("one survivor", _plain(3, 500, top_k=1), FLOAT32),
            _sample_case("greedy", _plain(2, 4100, temperature=0.0)),
            _sample_case("unfiltered", _plain(4, 500, temperature=1.5), FLOAT16),
            _sample_case("each row its own", _each_row_its_own, FLOAT32),
            _sample_case("awkward rows", lambda make: call(_awkward(make, 1100), top_k=2, top_p=0.6), FLOAT16),
            _sample_case("one token", _plain(2, 1, top_p=0.5)),
            _sample_case("no rows", _plain(0, 50, top_k=5)),
            _sample_case("llama", _plain(8, _LLAMA, top_k=50, top_p=0.9), size="large"),
            _sample_case("70000 rows", _plain(70000, 5, temperature=0.0), size="large"),
            _sample_case("over 2 GiB", _plain(17000, _LLAMA, top_p=0.9), size="huge"),
        ],
        benchmarks=[
            Benchmark(f"{rows}x{_LLAMA} {name}", device, _plain(rows, _LLAMA, **options), 2 * rows * _LLAMA)
            for device, rows in _SIZES
            for name, options in _FILTERS.items()
        ],
        eager=_eager_sample,
        peers=[Peer("transformers", _transformers, ("cpu", "cuda"))],
    ),
    "next_tokens": Suite(
        cases=[
            _step_case("every option", _step(_of(4, 300), Sampling(1.3, 0.8, 40, 0.9, 0.02))),
            _step_case("greedy", _step(_of(4, 4100), Sampling(temperature=0.0), scores=False, ends=35)),
            _step_case("small top-k", _step(_of(3, 8208), Sampling(1.0, 2.0, 12, 0.8), scores=False)),
            _step_case("top-p", _step(_of(2, 8208, 0.5), Sampling(top_p=0.6), ends=0), FLOAT32),
            _step_case("awkward rows", _step(lambda make: _awkward(make, 200), Sampling(top_k=9, top_p=0.7)), FLOAT16),
            _step_case("llama", _step(_of(4, _LLAMA), Sampling(1.1, 0.7, 50, 0.95)), size="large"),
            _step_case("several tiles a part", _step(_of(2, 300000), Sampling(top_k=3000)), size="large"),
        ],
        benchmarks=[
            Benchmark(f"{rows}x{_LLAMA} {name}", device, _endless(rows, Sampling(**_FILTERS[name])), 2 * rows * _LLAMA)
            for device, rows in _SIZES[::2]
            for name in ("greedy", "top-k, top-p")
        ],
        peers=[Peer("the choice alone", lambda: _choice_alone, ("cpu", "cuda"))],
    ),
    "draw_tokens": Suite(
        cases=[
            Case("by index, from probabilities", _drawn_by_index, FLOAT32),
            Case("awkward rows", lambda make: call(_awkward(make, 90), _seeds(make), Options(softcap=9.0)), BFLOAT16),
        ],
    ),
    "distribution": Suite(
        cases=[
            Case("softmax", _described(_of(3, 4200), "probabilities", temperature=0.7), FLOAT32 + BFLOAT16),
            Case("chosen tokens", _picked, BFLOAT16),
            Case("masked", _described(lambda make: _awkward(make, 90), "logits", top_k=7), FLOAT16),
            Case(
                "renormalised",
                _described(lambda make: _probabilities(make, 2, 700), "probabilities", top_p=0.5, probabilities=True),
                FLOAT32,
            ),
            Case("several tiles a part", _described(_of(2, 300000), "logarithms"), FLOAT32, "large"),
        ],
    ),
    "verify_drafts": Suite(
        cases=[
            Case("chains", _chains(4, 3, 4200), FLOAT32),
            Case("long, with a seed each", _chains(3, 33, 21, own_seeds=True), BFLOAT16),
            Case("no draft", _chains(2, 0, 50), FLOAT16),
            Case("no excess", _no_excess, FLOAT32),
        ],
    ),
}
