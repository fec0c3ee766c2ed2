"""Sample inputs and benchmarks for grouped products and experts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.experts import reference
from tilewright._runtime.torch_internals import grouped_mm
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
    Peer,
    Suite,
    call,
)

Maker = Callable[[Inputs], Arguments]


def uneven(rows: int, experts: int) -> list[int]:
    """Group sizes drawn from log-normal popularities, which span about a factor of ten among 128 experts."""
    generator = torch.Generator().manual_seed(0)
    popularity = (0.5 * torch.randn(experts, generator=generator, device="cpu")).softmax(0)
    return (popularity.cumsum(0) * rows).round().long().diff(prepend=torch.zeros(1, device="cpu").long()).tolist()


def _matrices(
    make: Inputs, experts: int, size_k: int, columns: int, transposed: bool = False, **options: Any
) -> Tensor:
    shape = (columns, size_k) if transposed else (size_k, columns)
    weights = make.randn(experts, *shape, scale=max(size_k, 1) ** -0.5, **options)
    return weights.mT if transposed else weights


def _weights(make: Inputs, experts: int, size_k: int, width: int, packed: bool = False, **options: Any) -> Any:
    """With `packed`, views of parameters stored as transformers stores them."""
    w_gate = _matrices(make, experts, size_k, width * (1 + packed), packed, **options)
    w_up = None if packed else _matrices(make, experts, size_k, width, **options)
    return w_gate, w_up, _matrices(make, experts, width, size_k, packed, **options)


def _product(sizes: Sequence[int], size_k: int, columns: int, transposed: bool = False) -> Maker:
    return lambda make: call(
        make.randn(sum(sizes), size_k),
        _matrices(make, len(sizes), size_k, columns, transposed),
        make.tensor(sizes, dtype=torch.int64),
    )


def _grouped(sizes: Sequence[int], size_k: int, width: int, **options: Any) -> Maker:
    return lambda make: call(
        make.randn(sum(sizes), size_k),
        *_weights(make, len(sizes), size_k, width, **options),
        make.tensor(sizes, dtype=torch.int64),
    )


def _routed(tokens: int, top_k: int, experts: int, size_k: int, width: int, **options: Any) -> Maker:
    def arguments(make: Inputs) -> Arguments:
        scores, ids = (make.noise(tokens, experts) + 0.2 * make.noise(experts)).topk(top_k)
        routing = make.tensor(ids, dtype=torch.int64), make.tensor(scores.softmax(-1), dtype=torch.float32)
        return call(make.randn(tokens, size_k), *_weights(make, experts, size_k, width, **options), *routing)

    return arguments


def _uncompiled(loop: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A loop over experts reads their sizes on the host, so the compiler would build it anew for each routing."""
    return lambda *arguments: torch.compiler.disable(loop)(*arguments)


def _grouped_mm_swiglu(x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, sizes: Tensor) -> Tensor:
    ends = sizes.cumsum(0, dtype=torch.int32)
    gate = grouped_mm(x, w_gate, ends)
    gate, up = gate.chunk(2, -1) if w_up is None else (gate, grouped_mm(x, w_up, ends))
    return grouped_mm(F.silu(gate) * up, w_down, ends)


def _grouped_mm_product(x: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
    return grouped_mm(x, weights, sizes.cumsum(0, dtype=torch.int32))


def _liger() -> Callable[..., Any]:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return lambda x, w_gate, w_up, w_down, ids, weights: LigerFusedMoEFunction.apply(
        x, w_gate.mT, w_down.mT, ids.int(), weights
    )


def _rows(name: str, device: Any, arguments: Maker, activations: int, weights: int, flops: int) -> list[Benchmark]:
    """Forward, and with backward. `activations` and `weights` count the elements that the forward must move."""
    size = 2 * (activations + weights)
    return [
        Benchmark(name, device, arguments, size, flops),
        Benchmark(f"{name} +bwd", device, arguments, 3 * size - activations, 3 * flops, backward=True),
    ]


_EXPERT = 3 * 2048 * 768  # the weights of one of Qwen3-30B-A3B's experts

_FEW_SCALARS = "outside the mainloop; on an H100, 1.2 to 1.4 times the portable kernels' speed"
ALLOWED_SPILLS = {
    ("sm90", "gpu_hopper.tw_experts_gate_hopper"): (48, _FEW_SCALARS),
    ("sm90", "gpu_hopper.tw_experts_gate_backward_hopper"): (
        72,
        f"{_FEW_SCALARS}. Only Triton 3.9, which was not timed, spills more than 48 bytes",
    ),
}

SUITES = {
    "grouped_matmul": Suite(
        cases=[
            Case("uneven", _product([40, 0, 130, 7], 48, 80), FLOAT32 + BFLOAT16),
            Case("odd widths", _product([3, 0, 14], 21, 9, transposed=True), FLOAT32),
            Case("no rows", _product([0, 0], 48, 80), FLOAT32),
            Case("empty K", _product([20, 30], 0, 80), FLOAT32),
            Case("300 experts", _product(uneven(2000, 300), 48, 80), FLOAT32, "large"),
            Case("many tiles", _product([*uneven(2100, 5), 0, 1], 208, 336), HALVES, "large"),
            Case("over 2 GiB", _product(uneven(600000, 256), 2048, 4096), BFLOAT16, "huge"),
        ],
        peers=[Peer("grouped_mm", lambda: _grouped_mm_product)],
        compare=rounded_intermediates,
    ),
    "grouped_swiglu": Suite(
        cases=[
            Case("uneven", _grouped([40, 0, 130, 7], 48, 80), BFLOAT16),
            Case("odd widths", _grouped([3, 0, 14], 21, 9, packed=True), FLOAT32),
            Case("float32 weights", _grouped([40, 70], 48, 80, dtype=torch.float32), BFLOAT16),
            Case("frozen weights", _grouped([40, 70], 48, 80, grad=False), BFLOAT16),
            Case("no rows", _grouped([0, 0], 48, 80, packed=True), FLOAT32),
            Case("many tiles", _grouped([*uneven(2100, 5), 0, 1], 208, 336), HALVES, "large"),
            Case("unaligned tiles", _grouped([150, 0, 77], 100, 68, packed=True), BFLOAT16, "large"),
            Case("over 2 GiB", _grouped(uneven(600000, 256), 4096, 2048), BFLOAT16, "huge"),
        ],
        benchmarks=_rows(
            "32768x2048x768, 128 experts",
            "cuda",
            _grouped(uneven(32768, 128), 2048, 768),
            2 * 32768 * 2048,
            128 * _EXPERT,
            2 * 32768 * _EXPERT,
        ),
        eager=_uncompiled(reference.grouped_swiglu),
        peers=[Peer("grouped_mm", lambda: _grouped_mm_swiglu)],
        compare=rounded_intermediates,
    ),
    "moe_swiglu": Suite(
        cases=[
            Case("transformers", _routed(45, 2, 3, 48, 32, packed=True), FLOAT32 + BFLOAT16),
            Case("decoding", _routed(2, 5, 8, 48, 32), FLOAT16),
            Case("no tokens", _routed(0, 2, 4, 48, 80, packed=True), FLOAT32),
            Case("no choices", _routed(3, 0, 4, 48, 80, packed=True), FLOAT32),
            Case("many tiles", _routed(700, 3, 7, 208, 336, packed=True), HALVES, "large"),
            Case("over 2 GiB", _routed(80000, 8, 256, 4096, 2048, packed=True), BFLOAT16, "huge"),
        ],
        benchmarks=_rows(
            "4096x2048x768, 8 of 128 experts",
            "cuda",
            _routed(4096, 8, 128, 2048, 768, packed=True),
            2 * 4096 * 2048,
            128 * _EXPERT,
            2 * 32768 * _EXPERT,
        ),
        eager=_uncompiled(reference.moe_swiglu),
        peers=[Peer("liger", _liger)],
        compare=rounded_intermediates,
    ),
}
