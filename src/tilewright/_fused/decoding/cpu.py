"""The decoding step on a CPU: one C++ call, which is given the model as a list of tensors and one of numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.decoding.records import (
    AnyCache,
    Decoder,
    DeltaCache,
    DeltaNet,
    LayerCache,
    Mixture,
    Rows,
    outputs_of,
)
from tilewright._fused.layer import Layer, SelfAttention, Step
from tilewright._fused.projection import Projection, adapters_in, base_of
from tilewright._fused.reference import NormParameters
from tilewright._kernels import dropout
from tilewright._kernels.formats.cpu_decode import packed_arguments
from tilewright._kernels.formats.operand import Operand, check_permutation
from tilewright._runtime.cpu import kernels


class _Writer:
    """Each method mirrors a record of cpu_model.h, which reads its fields in the same order."""

    def __init__(self) -> None:
        self.tensors: list[Tensor | None] = []
        self.numbers: list[float] = []

    def add(self, *tensors: Tensor | None) -> None:
        # Aliases, which keep the checked shapes whatever is later assigned to a parameter's `data`.
        self.tensors += [each if each is None else each.detach() for each in tensors]

    def step(self, step: Step) -> None:
        if isinstance(step, NormParameters):
            self.add(step.weight)
            self.numbers += step.eps, step.offset, 1.0
        else:
            self.add(None)
            self.numbers += 0.0, 0.0, 1.0 if step is None else step

    def matrix(self, matrix: Tensor | Operand) -> None:
        if isinstance(matrix, Tensor):
            self.add(matrix)
            return
        if matrix.permutation is not None:
            check_permutation("decode_step", matrix.permutation)
        data, scale, block_scales, zero_points, *constants = packed_arguments(matrix)
        self.add(None, data, scale, block_scales, zero_points, matrix.permutation)
        self.numbers += *constants, matrix.width

    def projections(self, *projections: Projection) -> None:
        self.numbers.append(len(projections))
        for each in projections:
            base, adapters = base_of(each), adapters_in(each)
            self.matrix(base.matrix())
            self.add(base.bias)
            self.numbers.append(len(adapters))
            for adapter in adapters:
                self.add(adapter.a, adapter.b, getattr(adapter, "seed", None))
                self.numbers += adapter.scale * dropout.gain(adapter.dropout_p), dropout.threshold(adapter.dropout_p)

    def mlp(self, mlp: Any) -> None:
        if isinstance(mlp, Mixture):
            self.numbers += outputs_of(mlp.router), mlp.top_k, mlp.normalizes
            self.projections(*mlp.inputs)
            for stack in mlp.stacks:
                self.matrix(stack)
            self.numbers.append(mlp.shared is not None)
            if mlp.shared is not None:
                self.numbers += mlp.shared.activation, mlp.shared_gate is not None
                self.projections(mlp.shared.output)
        else:
            self.numbers.append(mlp.activation)
            self.projections(*mlp.inputs)
            self.projections(mlp.output)

    def delta_net(self, net: DeltaNet, cache: DeltaCache) -> None:
        self.projections(*net.inputs)
        self.projections(net.output)
        self.step(net.norm)
        small = net.taps.T, net.taps_bias, net.a_log, net.dt_bias
        self.add(*cache, *[each if each is None else each.float().contiguous() for each in small])
        self.numbers += [net.key_heads, *[number for columns in net.layout for number in columns]]

    def attention(self, attention: SelfAttention, cache: LayerCache) -> None:
        self.projections(*attention.inputs)
        self.projections(attention.output)
        self.step(attention.q_norm)
        self.step(attention.k_norm)
        self.add(*cache, attention.sinks)
        window = min(attention.window[0], _LONGEST) if attention.window else _LONGEST
        self.numbers += attention.rotates, attention.interleaved, attention.gated
        self.numbers += attention.scale, attention.softcap or 0.0, window

    def layer(self, layer: Layer, cache: AnyCache) -> None:
        for step in (layer.norm, layer.after_attention, layer.mlp_norm, layer.after_mlp):
            self.step(step)
        self.numbers.append(isinstance(cache, DeltaCache))
        if isinstance(cache, DeltaCache):
            self.delta_net(layer.attention, cache)
        else:
            self.attention(layer.attention, cache)
        self.numbers.append(isinstance(layer.mlp, Mixture))
        self.mlp(layer.mlp)


_LONGEST = 2**31  # no length reaches it


def bind(decoder: Decoder, rows: Rows, caches: Sequence[AnyCache], logits: Tensor) -> Callable[[], None]:
    model = _Writer()
    model.matrix(decoder.embedding)
    model.step(decoder.norm)
    model.projections(decoder.head)
    model.numbers += decoder.embedding_scale, decoder.divisor, decoder.softcap or 0.0, len(caches)
    for layer, cache in zip(decoder.layers, caches, strict=True):
        model.layer(layer, cache)
    numbers = torch.tensor(model.numbers, dtype=torch.float64, device="cpu")
    return functools.partial(kernels.decode_step, model.tensors, numbers, *[each.detach() for each in (*rows, logits)])
