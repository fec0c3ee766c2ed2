"""A language model, its cache and a batch, as the decoding step takes them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._fused.layer import Layer
from tilewright._fused.projection import Projection, base_of
from tilewright._fused.reference import NormParameters
from tilewright._kernels.formats.operand import Operand
from tilewright._ops.experts.reference import Weights
from tilewright._ops.quantize.tensor import TransposedQuantized, operand_of


class Mixture(NamedTuple):
    """SwiGLU experts, in a layer's `mlp`. Each row goes to the `top_k` largest of the router's softmax."""

    router: Projection
    top_k: int
    normalizes: bool  # the chosen experts' weights, to a sum of one
    gate_up: Weights  # (E, H, 2 I), dense along H or packed along it
    down: Weights  # (E, I, H), likewise along I
    activations: str | None = None  # as `moe_swiglu` takes it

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
    return len(matrix.data if type(matrix) is Operand else matrix)


def heads_of(layer: Layer) -> int:
    attention = layer.attention
    return sum(map(outputs_of, attention.inputs)) // attention.head_dim - 2 * attention.kv_heads
