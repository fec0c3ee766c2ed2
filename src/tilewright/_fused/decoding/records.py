"""A language model, its cache and a batch, as the decoding step takes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._fused.layer import FeedForward, Layer, SelfAttention
from tilewright._fused.projection import Projection, base_of
from tilewright._fused.reference import NormParameters
from tilewright._kernels.formats.operand import Operand
from tilewright._ops.experts.reference import Weights
from tilewright._ops.quantize.tensor import TransposedQuantized, operand_of


class Columns(NamedTuple):
    """Key head h's share of something starts at column `start + h * stride` of the projections' joined outputs."""

    start: int
    stride: int


class DeltaLayout(NamedTuple):
    """A key head has `key_dim` of q and of k. For each of its value heads in turn it has `value_dim` of v and of z, and
    one of b and of a."""

    q: Columns
    k: Columns
    v: Columns
    z: Columns
    b: Columns
    a: Columns


class DeltaNet(NamedTuple):
    """A gated delta net, in a layer's `attention`.

    [q | k | v] go through the convolution and SiLU, and then the delta rule, with q and k of unit length, the usual
    scale, beta = sigmoid(b) and g = -exp(a_log) softplus(a + dt_bias). Each value head gives norm(result) * silu(z).
    """

    inputs: tuple[Projection, ...]  # one to four
    output: Projection
    layout: DeltaLayout
    key_heads: int
    key_dim: int
    taps: Tensor  # (channels of [q | k | v], W), the last on the current token
    taps_bias: Tensor | None
    a_log: Tensor  # (value heads,)
    dt_bias: Tensor
    norm: NormParameters  # of `value_dim`

    @property
    def value_heads(self) -> int:
        return self.a_log.numel()

    @property
    def value_dim(self) -> int:
        return self.norm.weight.numel()

    @property
    def shares(self) -> tuple[int, ...]:
        return delta_shares(self.value_heads // self.key_heads, self.key_dim, self.value_dim)


def delta_shares(group: int, key_dim: int, value_dim: int) -> tuple[int, ...]:
    """How many columns a key head with `group` value heads has of each part of a `DeltaLayout`."""
    return key_dim, key_dim, group * value_dim, group * value_dim, group, group


def delta_layout(key_heads: int, shares: Sequence[int], runs: Sequence[int]) -> DeltaLayout:
    """The parts lie in order, in runs of so many that are interleaved by key head.

    Qwen3.5 has six runs of one, and Qwen3-Next (4, 2).
    """
    found: list[Columns] = []
    start = 0
    for run in runs:
        sizes = shares[len(found) : len(found) + run]
        found += [Columns(start + sum(sizes[:i]), sum(sizes)) for i in range(run)]
        start += key_heads * sum(sizes)
    return DeltaLayout(*found)


class Mixture(NamedTuple):
    """SwiGLU experts, in a layer's `mlp`. Each row goes to the `top_k` largest of the router's softmax."""

    router: Projection
    top_k: int
    normalizes: bool  # the chosen experts' weights, to a sum of one
    gate_up: Weights  # (E, H, 2 I), dense along H or packed along it
    down: Weights  # (E, I, H), likewise along I
    activations: str | None = None  # as `moe_swiglu` takes it
    shared: FeedForward | None = None  # an expert that every row goes to
    shared_gate: Projection | None = None  # of one output, whose sigmoid is that expert's weight. Without it, 1

    @property
    def inputs(self) -> tuple[Projection, ...]:
        """The projections of its input, as far as it has them: the shared [gate | up], the router, the shared gate."""
        gates = () if self.shared_gate is None else (self.shared_gate,)
        return *(self.shared.inputs if self.shared else ()), self.router, *gates

    @property
    def stacks(self) -> tuple[Tensor | Operand, Tensor | Operand]:
        """`gate_up` and `down` as contiguous (E, N, K)."""
        stacks: list[Any] = [
            operand_of(each.mT, self.activations == "int8") if isinstance(each, TransposedQuantized) else each.mT
            for each in (self.gate_up, self.down)
        ]
        return stacks[0], stacks[1]


class Decoder(NamedTuple):
    """Projections are `Dense`, `Quantized` or `LoRA` around one of those, with no nested scales.

    Every tensor is contiguous. Dense weights have `dtype`; norms, biases and adapters may have any of the kernels'.
    An attention's `kv_heads` is always set, and its `window` is None or (earlier tokens that it sees, 0).
    Dropout needs `with_seeds`.
    """

    dtype: torch.dtype  # of the products' inputs, the cache and the logits
    stream_dtype: torch.dtype  # of the hidden state: `dtype`, or float32 as under autocast
    embedding: Tensor | Operand  # (V, H); a tensor has `stream_dtype`
    embedding_scale: float
    layers: tuple[Layer, ...]
    norm: NormParameters
    head: Projection
    divisor: float = 1.0  # of the logits
    softcap: float | None = None

    @property
    def width(self) -> int:
        return len(self.norm.weight)

    @property
    def vocabulary(self) -> int:
        return outputs_of(self.head)


class LayerCache(NamedTuple):
    """Token t of a sequence lies at t % capacity. The capacity exceeds each length, or holds the layer's window."""

    keys: Tensor  # (slots, kv heads, capacity, head_dim), contiguous
    values: Tensor
    cos: Tensor  # (positions, R / 2), contiguous, in any of the kernels' dtypes: an angle for each pair. Unless they
    sin: Tensor  # are interleaved, element i turns with i + R / 2. R is at most head_dim. Layers may share them


class DeltaCache(NamedTuple):
    """What a `DeltaNet` remembers. Unlike keys and values, it is changed again if a step is repeated.

    Token t's input to the convolution lies at t % W, and the W - 1 places before a sequence's first token hold zeros.
    So a step writes the one place that it does not read, and the value heads of a key head cannot race.
    """

    recent: Tensor  # (slots, W, channels), contiguous, in the decoder's dtype
    state: Tensor  # (slots, value heads, key_dim, value_dim), contiguous, float32


AnyCache = LayerCache | DeltaCache


class Rows(NamedTuple):
    """The batch. Each is a contiguous (B,) on the model's device, and may change in place between steps."""

    tokens: Tensor  # int64
    positions: Tensor  # int32: the token's row of the rotary tables
    lengths: Tensor  # int32: how many tokens came before it. Negative for an idle row, whose logits mean nothing
    slots: Tensor  # int32: its sequence in the cache. No two rows that are not idle share one


def matrix_of(projection: Projection) -> Any:
    """The base's (N, K): a tensor or an `Operand`."""
    return base_of(projection).matrix()


def outputs_of(projection: Projection) -> int:
    matrix = matrix_of(projection)
    return (matrix.data if type(matrix) is Operand else matrix).shape[0]


def heads_of(attention: SelfAttention) -> int:
    queries = sum(map(outputs_of, attention.inputs)) // attention.head_dim - 2 * attention.kv_heads
    return queries // (1 + attention.gated)


def projections_of(layer: Layer) -> list[Projection]:
    dense = layer.mlp.shared if isinstance(layer.mlp, Mixture) else layer.mlp
    return [*layer.attention.inputs, layer.attention.output, *layer.mlp.inputs, *([dense.output] if dense else [])]
