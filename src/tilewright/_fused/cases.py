"""Sample inputs and benchmarks for the blocks."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._fused.float8 import Float8
from tilewright._fused.projection import Dense, LoRA, Quantized
from tilewright._fused.reference import NormParameters
from tilewright._fused.swiglu import norm_and_swiglu
from tilewright._ops.gated import GELU, GELU_TANH, SILU
from tilewright._ops.lora.cases import adapter_of, seeded
from tilewright._ops.quantize.samples import packed_weight, with_nested_scales
from tilewright._ops.quantize.tensor import operand_of
from tilewright._runtime.torch_internals import pytree
from tilewright._testing.comparison import chained_float8_products, rounded_intermediates
from tilewright._testing.suite import (
    BFLOAT16,
    FLOAT32,
    HALVES,
    Adapter,
    Arguments,
    Benchmark,
    Case,
    Inputs,
    Peer,
    Suite,
    call,
)

# A block with a norm declines a float16 residual.
_WITH_RESIDUAL = FLOAT32 + BFLOAT16

Sample = Callable[[Inputs], Arguments]


def _linear(make: Inputs, inputs: int, outputs: int, *, bias: bool = False, **options: Any) -> Dense:
    weight = make.randn(outputs, inputs, scale=inputs**-0.5, **options)
    return Dense(weight, make.randn(outputs, **options) if bias else None)


def _normed(
    shape: tuple[int, ...],
    outputs: tuple[int, ...],
    *,
    adds: bool = False,
    down_from: int = 0,
    offset: float = 0.0,
    bias: bool = False,
    frozen: tuple[str, ...] = (),
    master: torch.dtype | None = None,
) -> Sample:
    """`down_from` adds an MLP's last projection. `master` is the dtype of the stream and the parameters."""

    def arguments(make: Inputs) -> Arguments:
        width = shape[-1]
        x = make.randn(*shape, dtype=None if adds else master)
        residual = make.randn(*shape, dtype=master) if adds else None
        weight = make.randn(width, mean=1.0 - offset, scale=0.3, dtype=master, grad="norm" not in frozen)
        projections = [
            _linear(make, width, size, bias=bias, dtype=master, grad=f"projection {i}" not in frozen)
            for i, size in enumerate(outputs)
        ]
        if down_from:
            projections.append(_linear(make, down_from, width, dtype=master, grad="down" not in frozen))
        return call(x, residual, NormParameters(weight, 1e-6, offset), projections)

    return arguments


def _mlp(shape: tuple[int, ...], hidden: int, *, joined: bool = False, **options: Any) -> Sample:
    return _normed(shape, (2 * hidden,) if joined else (hidden, hidden), adds=True, down_from=hidden, **options)


def _gated(
    shape: tuple[int, ...],
    outputs: int,
    activation: int = SILU,
    *,
    joined: bool = False,
    adds: bool = True,
    master: torch.dtype | None = None,
    **linear: Any,
) -> Sample:
    def arguments(make: Inputs) -> Arguments:
        *rows, width = shape
        gate, up = (make.randn(*rows, 2 * width), None) if joined else (make.randn(*shape), make.randn(*shape))
        projection = _linear(make, width, outputs, dtype=master, **linear)
        return call(gate, up, activation, projection, make.randn(*rows, outputs, dtype=master) if adds else None)

    return arguments


def _adapted(sample: Sample, *ranks: tuple[int, ...], dropout_p: float = 0.0) -> Sample:
    """The sample's projections, frozen, with adapters of these ranks on each in turn."""

    def arguments(make: Inputs) -> Arguments:
        remaining = iter(ranks)

        def adapt(base: Dense) -> Any:
            outputs, inputs = base.weight.shape
            adapters = tuple(adapter_of(make, inputs, outputs, rank, dropout_p) for rank in next(remaining))
            return LoRA(base._replace(weight=base.weight.requires_grad_(False)), adapters) if adapters else base

        return pytree.tree_map_only(Dense, adapt, sample(make), is_leaf=lambda each: type(each) is Dense)

    return arguments


def _quantized(sample: Sample, format: str, nested: bool = False, **options: Any) -> Sample:
    """The sample's bases, packed."""

    def arguments(make: Inputs) -> Arguments:
        def pack(base: Dense) -> Quantized:
            operand = operand_of(packed_weight(make, format, *base.weight.shape, **options))
            return Quantized(with_nested_scales(make, operand) if nested else operand, base.bias)

        return pytree.tree_map_only(Dense, pack, sample(make), is_leaf=lambda each: type(each) is Dense)

    return arguments


def _in_float8(sample: Sample, *which: int) -> Sample:
    """The sample's bases, or those with these indices."""

    def arguments(make: Inputs) -> Arguments:
        kinds, indices = (Dense, Quantized), itertools.count()

        def convert(base: Any) -> Any:
            return Float8(base, keep=True) if next(indices) in which or not which else base

        return pytree.tree_map_only(kinds, convert, sample(make), is_leaf=lambda each: type(each) in kinds)

    return arguments


def _float8_mlp(sample: Sample, activation: int = SILU, adds: bool = True) -> Sample:
    return lambda make: call(*_in_float8(sample)(make)[0], activation, adds)


def _in_bfloat16(x: Tensor, residual: Tensor, norm: NormParameters, projections: list[Any], *_: Any) -> Tensor | None:
    plain = pytree.tree_map_only(
        Float8, lambda each: each.inner, projections, is_leaf=lambda each: type(each) is Float8
    )
    return norm_and_swiglu(x, residual, norm, plain)


def _alone(rows: int, inputs: int, outputs: int, **options: Any) -> Sample:
    return lambda make: call(make.randn(1, rows, inputs), _linear(make, inputs, outputs, **options))


def _using(*, stream: bool = False, normed: bool = False, projected: slice = slice(0)) -> Adapter:
    """Only these results get a gradient."""

    def adapter(function: Callable[..., Any], *args: Any) -> list[Tensor]:
        result = function(*args)
        return [result.stream] * stream + [result.normed] * normed + result.projected[projected]

    return adapter


def _autocast(dtype: torch.dtype) -> Adapter:
    def adapter(function: Callable[..., Any], x: Tensor, *others: Any) -> Any:
        if not x.is_meta:
            with torch.autocast(x.device.type, dtype):
                return function(x, *others)
        # Meta tensors have no autocast, so the projections are cast here.
        cast = pytree.tree_map_only(
            Dense, lambda each: each.prepared(x.dtype, True), others, is_leaf=lambda each: type(each) is Dense
        )
        return function(x, *cast)

    return adapter


def _under_autocast(name: str, arguments: Sample) -> list[Case]:
    return [Case(f"{name}, autocast", arguments, (dtype,), adapter=_autocast(dtype)) for dtype in HALVES]


def _sliced_and_constant(make: Inputs) -> Arguments:
    """As a first layer's input may be, beside a float32 norm."""
    x, weight = make.randn(2, 9, 96, grad=False)[:, 1:, 16:80], make.randn(64, dtype=torch.float32)
    return call(x, None, NormParameters(weight, 1e-6, 0.0), [_linear(make, 64, 48)])


def _timed(name: str, arguments: Sample, weights: int, products: int = 3, adapter: Adapter | None = None) -> Benchmark:
    """A 1B model's shapes, for 16,384 tokens. `weights` is the number of them in the projections."""
    return Benchmark(
        f"{name} +bwd", "cuda", arguments, flops=2 * products * 16384 * weights, backward=True, adapter=adapter
    )


_AS_IN_A_LAYER = _using(stream=True, projected=slice(None))
_QKV = (64, 32, 32)

_RANK_16 = ((16,),) * 3

SUITES = {
    "project": Suite(
        cases=[
            Case("adapter", _adapted(_alone(9, 64, 48, bias=True), (8,)), FLOAT32 + BFLOAT16),
            Case("two with dropout", _adapted(_alone(9, 64, 48), (8, 20), dropout_p=0.3), BFLOAT16, adapter=seeded),
            Case("nested nf4", _quantized(_alone(9, 512, 48), "nf4", nested=True), BFLOAT16),
            Case("adapter in float8", _in_float8(_adapted(_alone(9, 136, 48, bias=True), (8,))), BFLOAT16),
            Case("permuted int4", _quantized(_alone(9, 256, 48, bias=True), "int4", permuted=True), BFLOAT16),
        ],
        benchmarks=[_timed("16384x2048 to 2048, rank 16", _adapted(_alone(16384, 2048, 2048), (16,)), 2048 * 2048, 2)],
        compare=rounded_intermediates,
    ),
    "norm_and_project": Suite(
        cases=[
            Case("q, k and v", _normed((2, 9, 64), _QKV), adapter=_AS_IN_A_LAYER),
            Case("gate and up", _normed((2, 9, 64), (80, 80), adds=True), _WITH_RESIDUAL, adapter=_AS_IN_A_LAYER),
            Case("every result, odd sizes", _normed((7, 67), (33, 5), adds=True, bias=True), _WITH_RESIDUAL),
            Case("gemma", _normed((7, 64), (48,), offset=1.0), BFLOAT16),
            Case("only k is used", _normed((7, 64), _QKV), FLOAT32, adapter=_using(projected=slice(1, 2))),
            Case("only the norm is used", _normed((7, 64), _QKV), FLOAT32, adapter=_using(normed=True)),
            Case("only the sum is used", _normed((7, 64), _QKV, adds=True), FLOAT32, adapter=_using(stream=True)),
            Case("frozen norm and k", _normed((7, 64), _QKV, bias=True, frozen=("norm", "projection 1")), FLOAT32),
            Case("all frozen", _normed((7, 64), (48,), frozen=("norm", "projection 0")), BFLOAT16),
            Case("sliced input with no gradient", _sliced_and_constant, BFLOAT16),
            *_under_autocast("q, k and v", _normed((7, 64), _QKV, bias=True, master=torch.float32)),
            *_under_autocast("added", _normed((7, 64), (48,), adds=True, master=torch.float32)),
            Case("adapters on q and v", _adapted(_normed((7, 64), _QKV, bias=True), (8,), (), (20, 4)), BFLOAT16),
            Case(
                "adapters with dropout",
                _adapted(_normed((7, 64), _QKV), *_RANK_16, dropout_p=0.2),
                FLOAT32,
                adapter=seeded,
            ),
            Case(
                "adapters, only k is used",
                _adapted(_normed((7, 64), _QKV), *_RANK_16),
                FLOAT32,
                adapter=_using(projected=slice(1, 2)),
            ),
            Case(
                "adapters, many tiles",
                _adapted(_normed((4200, 248), (64, 24, 24)), *_RANK_16),
                BFLOAT16,
                "large",
                _AS_IN_A_LAYER,
            ),
            Case("int4", _quantized(_normed((7, 256), _QKV, bias=True), "int4"), BFLOAT16, adapter=_AS_IN_A_LAYER),
            Case("adapters on nf4", _quantized(_adapted(_normed((18, 256), _QKV), (8,), (), (16,)), "nf4"), BFLOAT16),
            Case(
                "adapters on nf4, many tiles",
                _quantized(_adapted(_normed((4200, 256), (64, 32, 32)), *_RANK_16), "nf4"),
                BFLOAT16,
                "large",
                _AS_IN_A_LAYER,
            ),
            Case("float8", _in_float8(_normed((130, 136), _QKV, bias=True)), BFLOAT16, adapter=_AS_IN_A_LAYER),
            Case(
                "float8 for q alone, with adapters",
                _in_float8(_adapted(_normed((7, 64), _QKV), *_RANK_16), 0),
                BFLOAT16,
                "large",
            ),
            Case("10000 columns", _normed((3, 10000), (16,), adds=True), BFLOAT16, "large"),
            Case("split row", _normed((2, 140000), (16,), adds=True), FLOAT32, "large"),
            Case("many tiles", _normed((2, 150, 2048), (256, 64, 64)), size="large", adapter=_AS_IN_A_LAYER),
            Case("over 2 GiB", _normed((300000, 4096), (4096,), adds=True), BFLOAT16, "huge", _AS_IN_A_LAYER),
        ],
        benchmarks=[
            _timed("16384x2048 to q, k, v", _normed((16384, 2048), (2048, 512, 512)), 2048 * 3072, 3, _AS_IN_A_LAYER),
            _timed(
                "16384x2048 to q, k, v, rank 16",
                _adapted(_normed((16384, 2048), (2048, 512, 512)), *_RANK_16),
                2048 * 3072,
                2,
                _AS_IN_A_LAYER,
            ),
        ],
        compare=rounded_intermediates,
    ),
    "gate_and_project": Suite(
        cases=[
            Case("llama", _gated((2, 9, 80), 64)),
            Case("joined, odd sizes", _gated((7, 37), 67, GELU, joined=True, bias=True)),
            Case("gemma", _gated((7, 80), 64, GELU_TANH, adds=False), BFLOAT16),
            Case("frozen", _gated((7, 80), 64, grad=False), BFLOAT16),
            *_under_autocast("llama", _gated((7, 80), 64, master=torch.float32)),
            Case("adapter", _adapted(_gated((7, 80), 64), (8,)), BFLOAT16),
            Case("adapter on nf4", _quantized(_adapted(_gated((18, 256), 48), (8,)), "nf4"), BFLOAT16),
            Case("adapter, many tiles", _adapted(_gated((4200, 40), 504), (24,)), HALVES, "large"),
            Case("many tiles", _gated((2, 150, 2056), 256), size="large"),
            Case("over 2 GiB", _gated((150000, 8192), 2048), BFLOAT16, "huge"),
        ],
        benchmarks=[_timed("16384x8192 to 2048", _gated((16384, 8192), 2048), 8192 * 2048)],
        compare=rounded_intermediates,
    ),
    "norm_and_swiglu": Suite(
        cases=[
            Case("llama", _mlp((2, 9, 64), 80), _WITH_RESIDUAL),
            Case("joined", _mlp((40, 64), 48, joined=True, offset=1.0), BFLOAT16),
            Case("frozen gate and down", _mlp((40, 64), 48, frozen=("projection 0", "down")), FLOAT32),
            *_under_autocast("llama", _mlp((40, 64), 48, master=torch.float32)),
            Case("adapters", _adapted(_mlp((40, 64), 48), (), (8,), (20,)), BFLOAT16),
            Case("adapters, for Hopper", _adapted(_mlp((1100, 128), 272), *_RANK_16), BFLOAT16, "large"),
            Case("adapters on nf4", _quantized(_adapted(_mlp((40, 64), 48), (), (8,), (20,)), "nf4"), BFLOAT16),
            Case("enough rows for Hopper", _mlp((2, 550, 128), 272), _WITH_RESIDUAL, "large"),
            Case("joined, for Hopper", _mlp((1100, 128), 272, joined=True), BFLOAT16, "large"),
            Case("over 2 GiB", _mlp((150000, 2048), 8192), BFLOAT16, "huge"),
        ],
        benchmarks=[
            _timed("16384x2048x8192", _mlp((16384, 2048), 8192), 3 * 2048 * 8192),
            _timed("16384x2048x8192, rank 16", _adapted(_mlp((16384, 2048), 8192), *_RANK_16), 3 * 2048 * 8192, 2),
        ],
        compare=rounded_intermediates,
    ),
    "float8_mlp": Suite(
        cases=[
            Case("llama", _float8_mlp(_mlp((2, 9, 64), 136)), BFLOAT16),
            Case("gemma, odd sizes", _float8_mlp(_mlp((9, 37), 67, offset=1.0), GELU_TANH, False), BFLOAT16, "large"),
            Case(
                "adapters on nf4",
                _float8_mlp(_quantized(_adapted(_mlp((40, 64), 128), *_RANK_16), "nf4")),
                BFLOAT16,
                "large",
            ),
            Case("many tiles", _float8_mlp(_mlp((2, 1100, 392), 520)), BFLOAT16, "large"),
            Case("over 2 GiB", _float8_mlp(_mlp((300000, 2048), 8192)), BFLOAT16, "huge"),
        ],
        benchmarks=[
            _timed("16384x2048x8192", _float8_mlp(_mlp((16384, 2048), 8192)), 3 * 2048 * 8192),
            _timed(
                "16384x2048x8192, rank 16",
                _float8_mlp(_adapted(_mlp((16384, 2048), 8192), *_RANK_16)),
                3 * 2048 * 8192,
                2,
            ),
        ],
        peers=[Peer("ours in bfloat16", lambda: _in_bfloat16)],
        compare=chained_float8_products,
        # A traced block runs its reference, and the least difference tips some float8 codes by a whole step.
        traced_error=torch.finfo(torch.float8_e4m3fn).eps / 2,
        only_float8=True,
    ),
}
