"""Sample models for the decoding step."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.decoding.dropout import SeededAdapter
from tilewright._fused.decoding.records import (
    AnyCache,
    Decoder,
    DeltaCache,
    DeltaNet,
    LayerCache,
    Mixture,
    delta_layout,
    delta_shares,
)
from tilewright._fused.layer import FeedForward, Layer, SelfAttention, Step
from tilewright._fused.projection import Dense, LoRA, Projection, Quantized
from tilewright._fused.reference import NormParameters
from tilewright._ops.gated import GELU, GELU_TANH, SILU
from tilewright._ops.lora.reference import Adapter
from tilewright._ops.quantize.samples import packed_weight
from tilewright._ops.quantize.tensor import operand_of
from tilewright._testing.comparison import rounded_intermediates
from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Arguments, Case, Inputs, Suite, call


@dataclass(frozen=True)
class Model:
    """Makes the step's arguments. A negative length is an idle row."""

    lengths: tuple[int, ...]
    width: int = 64
    hidden: int = 96
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    rotary: int | None = None  # how much of a head turns; 0 for none of it
    interleaved: bool = False
    score_cap: float | None = None
    sinks: bool = False
    gated: bool = False
    delta_nets: int = 0  # how many of the first layers are those. Their value heads are `heads`, of `head_dim`
    key_dim: int = 24
    taps: int = 4
    vocabulary: int = 83
    layers: int = 1
    capacity: int = 32
    window: int | None = None
    joined: bool = False
    bias: bool = False
    head_norms: bool = False
    offset: float = 0.0
    after: str | float | None = None  # "norm", or a factor
    activation: int = SILU
    embedding_scale: float = 1.0
    divisor: float = 1.0
    softcap: float | None = None
    ranks: tuple[int, ...] = ()
    dropout_p: float = 0.0  # of each projection's first adapter
    format: str = ""
    packing: tuple[tuple[str, Any], ...] = ()
    tied: bool = False  # the head is packed too, and is the embedding
    experts: int = 0
    top_k: int = 2
    normalizes: bool = True
    shared: int = 0  # the hidden size of a shared expert
    shared_gate: bool = True
    master: torch.dtype | None = None  # of the hidden state and the small parameters

    def __call__(self, make: Inputs) -> Arguments:
        count, like = len(self.lengths), make.randn(1, dtype=self.master, grad=False)
        recurs = [number < self.delta_nets for number in range(self.layers)]
        caches: list[AnyCache] = [(self._states if each else self._cache)(make, count + 1) for each in recurs]
        layers, norm = tuple(self._layer(make, each) for each in recurs), self._norm(make, self.width)
        head: Any = self._linear(make, self.width, self.vocabulary, plain=not self.tied)
        embedding = (
            head.operand if self.tied else make.randn(self.vocabulary, self.width, dtype=self.master, grad=False)
        )
        ends = (self.embedding_scale, layers, norm, head, self.divisor, self.softcap)
        positions = [0 if length < 0 else length + row % 3 for row, length in enumerate(self.lengths)]
        places = [make.tensor(each, dtype=torch.int32) for each in (positions, self.lengths, range(count, 0, -1))]
        decoder = Decoder(caches[0][0].dtype, like.dtype, embedding, *ends)
        return call(make.randint(self.vocabulary, count), *places, decoder, caches)

    def _cache(self, make: Inputs, slots: int) -> LayerCache:
        keys, values = (make.randn(slots, self.kv_heads, self.capacity, self.head_dim, grad=False) for _ in "kv")
        angles = make.noise(max(self.lengths) + 3, (self.rotary or self.head_dim) // 2) * 3
        tables = [make.tensor(each, dtype=self.master, grad=False) for each in (angles.cos(), angles.sin())]
        return LayerCache(keys, values, *tables)

    @property
    def _shares(self) -> tuple[int, ...]:
        return delta_shares(self.heads // self.kv_heads, self.key_dim, self.head_dim)

    def _states(self, make: Inputs, slots: int) -> DeltaCache:
        recent = make.randn(slots, self.taps, self.kv_heads * sum(self._shares[:3]), grad=False)
        state = make.randn(slots, self.heads, self.key_dim, self.head_dim, scale=0.1, dtype=torch.float32, grad=False)
        return DeltaCache(recent, state)

    def _norm(self, make: Inputs, width: int) -> NormParameters:
        weight = make.randn(width, mean=1.0 - self.offset, scale=0.3, dtype=self.master, grad=False)
        return NormParameters(weight, 1e-5, self.offset)

    def _after(self, make: Inputs) -> Step:
        return self._norm(make, self.width) if isinstance(self.after, str) else self.after

    def _weight(self, make: Inputs, *shape: int, plain: bool = False) -> Any:
        if self.format and not plain:
            return packed_weight(make, self.format, *shape, **dict(self.packing))
        return make.randn(*shape, scale=shape[-1] ** -0.5, grad=False)

    def _linear(self, make: Inputs, inputs: int, outputs: int, *, plain: bool = False) -> Projection:
        weight = self._weight(make, outputs, inputs, plain=plain)
        bias = make.randn(outputs, scale=0.3, grad=False) if self.bias else None
        base = Dense(weight, bias) if isinstance(weight, Tensor) else Quantized(operand_of(weight), bias)

        def factor(*shape: int) -> Tensor:
            return make.randn(*shape, scale=shape[1] ** -0.5, dtype=torch.float32, grad=False)

        adapters: Any = tuple(Adapter(factor(rank, inputs), factor(outputs, rank), 0.6) for rank in self.ranks)
        if adapters and self.dropout_p:
            adapters = SeededAdapter._make((*adapters[0][:3], self.dropout_p, make.randint(2**31, 2))), *adapters[1:]
        return LoRA(base, adapters) if adapters else base

    def _inputs(self, make: Inputs, *sizes: int) -> tuple[Projection, ...]:
        return tuple(self._linear(make, self.width, size) for size in ((sum(sizes),) if self.joined else sizes))

    def _delta_net(self, make: Inputs) -> DeltaNet:
        """As Qwen3-Next's if `joined`, and else as Qwen3.5's."""
        q, k, v, z, b, a = (self.kv_heads * each for each in self._shares)
        sizes, runs = ((q + k + v + z, b + a), (4, 2)) if self.joined else ((q + k + v, z, b, a), (1,) * 6)
        small = functools.partial(make.randn, dtype=self.master, grad=False)
        return DeltaNet(
            tuple(self._linear(make, self.width, size) for size in sizes),
            self._linear(make, v, self.width),
            delta_layout(self.kv_heads, self._shares, runs),
            self.kv_heads,
            self.key_dim,
            small(q + k + v, self.taps, scale=0.5),
            small(q + k + v, scale=0.3) if self.bias else None,
            small(self.heads, mean=-1.0),
            small(self.heads),
            self._norm(make, self.head_dim),
        )

    def _attention(self, make: Inputs) -> SelfAttention:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return SelfAttention(
            self._inputs(make, queries * (1 + self.gated), keys, keys),
            self._linear(make, queries, self.width),
            self.head_dim,
            self.kv_heads,
            self._norm(make, self.head_dim) if self.head_norms else None,
            self._norm(make, self.head_dim) if self.head_norms else None,
            self.rotary != 0,
            self.head_dim**-0.5,
            None if self.window is None else (self.window - 1, 0),
            self.interleaved,
            self.score_cap,
            make.randn(self.heads, mean=2.0, scale=2.0, dtype=self.master, grad=False) if self.sinks else None,
            self.gated,
        )

    def _layer(self, make: Inputs, recurs: bool) -> Layer:
        attention = self._delta_net(make) if recurs else self._attention(make)
        first, second = self._norm(make, self.width), self._norm(make, self.width)
        return Layer(first, attention, self._after(make), second, self._mlp(make), self._after(make))

    def _feed_forward(self, make: Inputs, hidden: int) -> FeedForward:
        return FeedForward(self._inputs(make, hidden, hidden), self._linear(make, hidden, self.width), self.activation)

    def _mlp(self, make: Inputs) -> Any:
        if not self.experts:
            return self._feed_forward(make, self.hidden)
        shapes = (2 * self.hidden, self.width), (self.width, self.hidden)
        gate_up, down = (self._weight(make, self.experts, *shape).mT for shape in shapes)
        router = Dense(self._weight(make, self.experts, self.width, plain=True))
        shared = self._feed_forward(make, self.shared) if self.shared else None
        gate = self._linear(make, self.width, 1, plain=True) if self.shared and self.shared_gate else None
        return Mixture(router, self.top_k, self.normalizes, gate_up, down, None, shared, gate)


def _on_copies(function: Callable[..., Tensor], *arguments: Any) -> list[Tensor]:
    """The logits of the rows that are not idle, and the caches."""
    tokens, positions, lengths, slots, decoder, caches = arguments
    copies = [cache._make((cache[0].clone(), cache[1].clone(), *cache[2:])) for cache in caches]
    logits = function(tokens, positions, lengths, slots, decoder, copies).masked_fill(lengths[:, None] < 0, 0)
    return [logits, *[each for cache in copies for each in cache[:2]]]


def _case(name: str, model: Model, dtypes: Sequence[torch.dtype] = BFLOAT16, size: Any = "small") -> Case:
    return Case(name, model, tuple(dtypes), size, _on_copies)


_ONE, _FEW, _BOTH = (21,), (5, -1, 0, 31, 17), FLOAT32 + BFLOAT16
_MANY = tuple(row * 7 % 33 - 1 for row in range(70))
_GEMMA: dict[str, Any] = {"after": "norm", "offset": 1.0, "head_norms": True, "activation": GELU_TANH, "softcap": 2.0}
_GRANITE: dict[str, Any] = {"after": 0.3, "embedding_scale": 12.0, "divisor": 4.0, "bias": True}
_ODD: dict[str, Any] = {"width": 50, "hidden": 37, "heads": 3, "kv_heads": 1, "head_dim": 24, "rotary": 12}
_WIDE: dict[str, Any] = {"width": 2048, "hidden": 2816, "heads": 32, "kv_heads": 8, "head_dim": 64, "vocabulary": 5003}
_HYBRID: dict[str, Any] = {"layers": 2, "delta_nets": 1, "gated": True, "head_norms": True, "offset": 1.0}
_DELTA: dict[str, Any] = {"delta_nets": 1, "head_dim": 128, "key_dim": 128}
_GROUPS, _ASYMMETRIC = (("group_size", 32),), (("group_size", 32), ("symmetric", False))

SUITES = {
    "decode_step": Suite(
        cases=[
            _case("llama", Model(_FEW), FLOAT32 + FLOAT16 + BFLOAT16),
            _case("llama, one row", Model(_ONE, layers=2), _BOTH),
            _case("gemma, a window as a ring", Model((70, 3, 19), window=20, capacity=20, **_GEMMA), _BOTH),
            _case("gemma, one row, a short window", Model((45,), window=9, embedding_scale=8.0, **_GEMMA)),
            _case("granite", Model(_FEW, rotary=0, activation=GELU, **_GRANITE), FLOAT32),
            _case("granite, one row", Model(_ONE, **_GRANITE), FLOAT32),
            _case("joined and odd", Model(_FEW, joined=True, bias=True, **_ODD), FLOAT32),
            _case("joined and odd, one row", Model(_ONE, joined=True, **_ODD), FLOAT16),
            _case("long", Model((1500, 40), capacity=1536, heads=2, kv_heads=1, head_dim=64), _BOTH),
            _case(
                "interleaved and capped", Model(_FEW, interleaved=True, score_cap=0.7, head_norms=True, **_ODD), _BOTH
            ),
            _case("sinks, in pieces", Model((300, 0), capacity=320, heads=6, head_dim=64, sinks=True), _BOTH),
            _case("one head of keys for 20", Model(_FEW, heads=20, kv_heads=1), _BOTH),
            _case("split along K", Model(_FEW, hidden=1088, bias=True, ranks=(4,)), FLOAT32),
            _case("many rows", Model(_MANY)),
            _case("two adapters, under autocast", Model(_FEW, ranks=(8, 3), master=torch.float32)),
            _case("dropout", Model(_FEW, ranks=(8, 3), dropout_p=0.3, bias=True), _BOTH),
            _case("dropout, one row", Model(_ONE, ranks=(4,), dropout_p=0.3, **_ODD), FLOAT32),
            _case("adapters on nf4, one row", Model(_ONE, hidden=128, ranks=(8,), format="nf4")),
            _case("int4, tied", Model(_FEW, format="int4", packing=_ASYMMETRIC, tied=True, bias=True), _BOTH),
            _case("int8, joined", Model(_FEW, format="int8", joined=True, packing=(("scale_by_row", True),))),
            _case("float8, one row", Model(_ONE, format="fp8_e4m3")),
            _case("int4, permuted", Model(_FEW, format="int4", packing=(*_GROUPS, ("permuted", True)))),
            _case("experts", Model((5, 0), experts=6, hidden=48), FLOAT32),
            _case("experts, one row", Model(_ONE, experts=12, top_k=3, normalizes=False, hidden=32), _BOTH),
            _case("packed experts", Model((5, 0), experts=6, format="int4", packing=_GROUPS), _BOTH),
            _case("experts, more choices than experts", Model(_FEW, experts=4, hidden=48), FLOAT32),
            _case("delta net, then gated attention", Model((6, -1, 1), rotary=4, **_HYBRID), _BOTH),
            _case(
                "delta net, interleaved and odd, one row",
                Model(_ONE, delta_nets=1, joined=True, bias=True, taps=3, ranks=(4,), **_ODD),
                FLOAT32,
            ),
            _case(
                "delta net in strips",
                Model((2,), delta_nets=1, heads=1, kv_heads=1, key_dim=130, head_dim=136),
                FLOAT32,
            ),
            _case("delta net of 128, int4", Model((7,), heads=2, kv_heads=1, format="int4", packing=_GROUPS, **_DELTA)),
            _case("gates, in pieces", Model((300,), capacity=320, head_dim=64, gated=True, joined=True)),
            _case("shared expert", Model((5, 0), experts=6, hidden=32, shared=160, bias=True, ranks=(4,)), FLOAT32),
            _case(
                "shared expert with no gate, one row", Model(_ONE, experts=6, hidden=32, shared=48, shared_gate=False)
            ),
            _case("delta nets of 128, many rows", Model(_MANY, **_DELTA), BFLOAT16, "large"),
            _case("delta nets of 256", Model(_FEW, delta_nets=1, head_dim=256, key_dim=256, taps=8), FLOAT16, "large"),
            _case(
                "gated heads of 256",
                Model((900, 77), capacity=1024, heads=16, head_dim=256, rotary=64, **_HYBRID),
                _BOTH,
                "large",
            ),
            _case(
                "10 of 512 experts, and a shared one",
                Model(_FEW, experts=512, top_k=10, hidden=32, shared=512),
                FLOAT32,
                "large",
            ),
            _case("states over 2 GiB", Model(_ONE * 1100, heads=32, kv_heads=16, **_DELTA), BFLOAT16, "huge"),
            *[
                _case(f"wide, {count} rows{format and ', '}{format}", model, BFLOAT16, "large")
                for count in (1, 20, 50, 200)
                for format in ("", "int4")
                for model in [Model((_MANY[1:] * 3)[:count], format=format, **_WIDE)]
            ],
            _case("wide, with adapters", Model(_FEW, ranks=(64,), **_WIDE), BFLOAT16, "large"),
            _case("heads of 128", Model((900, 77), capacity=1024, heads=16, head_dim=128), _BOTH, "large"),
            _case("heads of 256", Model((900, 77), capacity=1024, head_dim=256, **_GEMMA), _BOTH, "large"),
            _case("capped heads of 256", Model((900,), capacity=1024, head_dim=256, score_cap=2.0), _BOTH, "large"),
            _case("over 2 GiB", Model(_ONE, width=8192, vocabulary=262144, capacity=2**26), BFLOAT16, "huge"),
        ],
        compare=rounded_intermediates,
    )
}
