"""Sample inputs and benchmarks for grouped products and experts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.experts import lora_moe_swiglu, moe_swiglu, reference
from tilewright._ops.experts.reference import LowRank
from tilewright._ops.quantize import dequantize
from tilewright._ops.quantize.samples import packed_weight
from tilewright._runtime.torch_internals import grouped_mm
from tilewright._testing.comparison import chained_float8_products, clamped_intermediates, rounded_intermediates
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


def packed_stack(make: Inputs, shape: Sequence[int], format: str, along_k: bool = True, **options: Any) -> Any:
    """Weights of `shape`, (E, K, N)."""
    experts, size_k, columns = shape
    if along_k:
        return packed_weight(make, format, experts, columns, size_k, **options).mT
    return packed_weight(make, format, *shape, **options)


def _matrices(make: Inputs, experts: int, size_k: int, columns: int, transposed: bool = False, **options: Any) -> Any:
    """With a `format` among the options, they are `packed_stack`'s."""
    if "format" in options:
        return packed_stack(make, (experts, size_k, columns), **options)
    shape = (columns, size_k) if transposed else (size_k, columns)
    weights = make.randn(experts, *shape, scale=max(size_k, 1) ** -0.5, **options)
    return weights.mT if transposed else weights


def _weights(make: Inputs, experts: int, size_k: int, width: int, joined: bool = False, **options: Any) -> Any:
    """With `joined`, views of parameters stored as transformers stores them."""
    w_gate = _matrices(make, experts, size_k, width * (1 + joined), joined, **options)
    w_up = None if joined else _matrices(make, experts, size_k, width, **options)
    return w_gate, w_up, _matrices(make, experts, width, size_k, joined, **options)


def _product(sizes: Sequence[int], size_k: int, columns: int, transposed: bool = False, **options: Any) -> Maker:
    return lambda make: call(
        make.randn(sum(sizes), size_k),
        _matrices(make, len(sizes), size_k, columns, transposed, **options),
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


def _adapted(
    tokens: int,
    top_k: int,
    experts: int,
    size_k: int,
    width: int,
    ranks: tuple[int, int],
    trained: bool = False,
    **packing: Any,
) -> Maker:
    """Float32 factors, as PEFT stores them, for gate and up and for down. A rank of 0 is no adapter."""

    def update(make: Inputs, weights: Tensor, rank: int) -> LowRank | None:
        if not rank:
            return None
        _, inputs, outputs = weights.shape
        a = make.randn(experts, rank, inputs, scale=inputs**-0.5, dtype=torch.float32)
        b = make.randn(outputs, rank, experts, scale=rank**-0.5, dtype=torch.float32)
        return LowRank(a.mT, b.permute(2, 1, 0), 0.75)

    def arguments(make: Inputs) -> Arguments:
        (x, w_gate_up, _, w_down, *routing), _ = _routed(
            tokens, top_k, experts, size_k, width, joined=True, **(packing or {"grad": trained})
        )(make)
        return call(x, w_gate_up, w_down, *routing, *map(update, (make, make), (w_gate_up, w_down), ranks))

    return arguments


def _with(arguments: Maker, *biases: str, **gating: Any) -> Maker:
    """Adds the gate's options, and the `biases` that it names, for the stacks among the arguments."""

    def with_options(make: Inputs) -> Arguments:
        given, _ = arguments(make)
        first, *_, last = [each for each in given if len(getattr(each, "shape", ())) == 3] * 2
        stacks = {name: last if name == "down_bias" else first for name in biases}
        return call(*given, **{name: make.randn(*w.shape[::2], scale=0.5) for name, w in stacks.items()}, **gating)

    return with_options


def _as_gpt_oss(arguments: Maker, limit: float = 1.503) -> Maker:
    """By default with a limit that many values pass and none equals: there `clamp`'s gradient depends on the torch."""
    return _with(arguments, "gate_bias", "down_bias", interleaved=True, alpha=1.702, limit=limit, up_offset=1.0)


def _merging(moe: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PEFT's way: each call adds the updates to all the experts' weights, and `moe` runs on the sums."""

    def merged(weights: Tensor, update: LowRank | None) -> Tensor:
        if update is None:
            return weights
        a, b = update.a.to(weights.dtype), update.b.to(weights.dtype)
        return torch.baddbmm(weights.mT, b.mT, a.mT, alpha=update.scale).mT

    return lambda x, w_gate_up, w_down, ids, weights, gate_up, down: moe(
        x, merged(w_gate_up, gate_up), None, merged(w_down, down), ids, weights
    )


def _grouped_mm_mixture(x: Tensor, w_gate: Tensor, w_up: None, w_down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return reference.mixture(
        lambda rows, sizes: _grouped_mm_swiglu(rows, w_gate, w_up, w_down, sizes), len(w_gate), x, ids, weights
    )


def _uncompiled(loop: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A loop over experts reads their sizes on the host, so the compiler would build it anew for each routing."""
    return lambda *arguments, **options: torch.compiler.disable(loop)(*arguments, **options)


def _grouped_mm_swiglu(x: Tensor, w_gate: Tensor, w_up: Tensor | None, w_down: Tensor, sizes: Tensor) -> Tensor:
    ends = sizes.cumsum(0, dtype=torch.int32)
    gate = grouped_mm(x, w_gate, ends)
    gate, up = gate.chunk(2, -1) if w_up is None else (gate, grouped_mm(x, w_up, ends))
    return grouped_mm(F.silu(gate) * up, w_down, ends)


def _liger() -> Callable[..., Any]:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return lambda x, w_gate, w_up, w_down, ids, weights: LigerFusedMoEFunction.apply(
        x, w_gate.mT, w_down.mT, ids.int(), weights
    )


def _on_dense_weights() -> Callable[..., Tensor]:
    """Our op on the packed weights' values, which the first call expands."""
    values = functools.cache(lambda q, dtype: dequantize(q, dtype).mT)
    return lambda x, w_gate, w_up, w_down, *routing: moe_swiglu(
        x, values(w_gate.mT, x.dtype), w_up, values(w_down.mT, x.dtype), *routing
    )


def _rows(
    name: str,
    device: Any,
    arguments: Maker,
    activations: int,
    weights: int,
    flops: int,
    passes: int = 3,
    without: tuple[str, ...] = ("dense",),
) -> list[Benchmark]:
    """Forward, and with backward. `activations` and `weights` count the elements that the forward must move.

    Training makes three `passes` over weights, or two over frozen ones.
    """
    row = functools.partial(Benchmark, device=device, arguments=arguments, without=without)
    return [
        row(name, bytes=2 * (activations + weights), flops=flops),
        row(f"{name} +bwd", bytes=5 * activations + 2 * passes * weights, flops=passes * flops, backward=True),
    ]


_EXPERT = 3 * 2048 * 768  # the weights of one of Qwen3-30B-A3B's experts
_GPT_OSS_EXPERT = 3 * 2880 * 2880
_GPTQ: dict[str, Any] = {"format": "int4", "group_size": 32, "symmetric": False, "permuted": True}


def _int4_row(tokens: int) -> Benchmark:
    """With 16-bit scales for groups of 128. Only the experts that are chosen must be read."""
    chosen = 128 * (1 - (1 - 8 / 128) ** tokens)
    size = round(chosen * _EXPERT * (1 / 2 + 2 / 128)) + 4 * tokens * 2048
    arguments = _routed(tokens, 8, 128, 2048, 768, joined=True, format="int4")
    name = f"{tokens}x2048x768, 8 of 128 experts, packed int4"
    return Benchmark(name, "cuda", arguments, size, 16 * tokens * _EXPERT, without=("liger", "compile"))


_FEW_SCALARS = "outside the mainloop; on an H100, 1.2 to 1.4 times the portable kernels' speed"
ALLOWED_SPILLS = {
    ("sm90", "gpu_hopper.tw_experts_gate_hopper"): (48, _FEW_SCALARS),
    ("sm90", "gpu_hopper.tw_experts_gate_backward_hopper"): (
        64,
        f"{_FEW_SCALARS}. Only the kernel with adapters spills more than 48 bytes, and only under Triton 3.9",
    ),
}

SUITES = {
    "grouped_matmul": Suite(
        cases=[
            Case("uneven", _product([40, 0, 130, 7], 48, 80), FLOAT32 + BFLOAT16),
            Case("odd widths", _product([3, 0, 14], 21, 9, transposed=True), FLOAT32),
            Case("no rows", _product([0, 0], 48, 80), FLOAT32),
            Case("bias", _with(_product([70, 0, 9], 16, 300), "bias"), FLOAT32 + BFLOAT16),
            Case("bias, no rows", _with(_product([0, 0], 48, 80), "bias"), FLOAT32),
            Case("bias, 300 experts", _with(_product(uneven(2000, 300), 48, 80), "bias"), FLOAT16, "large"),
            Case("empty K", _product([20, 30], 0, 80), FLOAT32),
            Case("packed mxfp4", _product([9, 0, 20], 96, 40, format="mxfp4"), BFLOAT16),
            Case("packed fp6 along N", _product([9, 0, 20], 21, 64, format="fp6_e2m3", along_k=False), FLOAT32),
            Case("packed int8, over 2 GiB", _product(uneven(272, 136), 4096, 4096, format="int8"), BFLOAT16, "huge"),
            Case("300 experts", _product(uneven(2000, 300), 48, 80), FLOAT32, "large"),
            Case("many tiles", _product([*uneven(2100, 5), 0, 1], 208, 336), HALVES, "large"),
            Case("over 2 GiB", _product(uneven(600000, 256), 2048, 4096), BFLOAT16, "huge"),
        ],
        compare=rounded_intermediates,
    ),
    "grouped_swiglu": Suite(
        cases=[
            Case("uneven", _grouped([40, 0, 130, 7], 48, 80), BFLOAT16),
            Case("odd widths", _grouped([3, 0, 14], 21, 9, joined=True), FLOAT32),
            Case("float32 weights", _grouped([40, 70], 48, 80, dtype=torch.float32), BFLOAT16),
            Case(
                "GELU, three biases",
                _with(_grouped([3, 0, 14], 21, 9), "gate_bias", "up_bias", "down_bias", gate_activation="gelu"),
                FLOAT32,
            ),
            Case(
                "limit after the activation",
                _with(_grouped([9, 4], 16, 40, joined=True), limit=0.75, limit_activated=True),
                FLOAT32,
            ),
            Case("frozen weights", _grouped([40, 70], 48, 80, grad=False), BFLOAT16),
            Case("no rows", _grouped([0, 0], 48, 80, joined=True), FLOAT32),
            Case("many tiles", _grouped([*uneven(2100, 5), 0, 1], 208, 336), HALVES, "large"),
            Case("packed fp8", _grouped([5, 0, 18], 64, 32, format="fp8_e4m3"), FLOAT16),
            Case("unaligned tiles", _grouped([150, 0, 77], 100, 68, joined=True), BFLOAT16, "large"),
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
            Case("transformers", _routed(45, 2, 3, 48, 32, joined=True), FLOAT32 + BFLOAT16),
            Case("decoding", _routed(2, 5, 8, 48, 32), FLOAT16),
            Case("no tokens", _routed(0, 2, 4, 48, 80, joined=True), FLOAT32),
            Case("gpt-oss", _as_gpt_oss(_routed(13, 2, 3, 48, 37, joined=True)), FLOAT32 + BFLOAT16),
            Case("tanh GELU", _with(_routed(9, 2, 3, 48, 32, joined=True), gate_activation="gelu_tanh"), FLOAT16),
            Case("gpt-oss, no tokens", _as_gpt_oss(_routed(0, 2, 4, 48, 80, joined=True)), FLOAT32),
            Case("gpt-oss, packed", _as_gpt_oss(_routed(2, 2, 4, 64, 32, joined=True, format="mxfp4")), BFLOAT16),
            Case("gpt-oss, many tiles", _as_gpt_oss(_routed(400, 3, 5, 136, 1048, joined=True)), HALVES, "large"),
            Case("clamped, many tiles", _with(_routed(400, 3, 5, 136, 272), limit=1.5), BFLOAT16, "large"),
            Case("gpt-oss, over 2 GiB", _as_gpt_oss(_routed(80000, 8, 32, 256, 2048, joined=True)), BFLOAT16, "huge"),
            Case("many choices", _routed(130, 8, 9, 16, 16, joined=True), FLOAT32),
            Case("no choices", _routed(3, 0, 4, 48, 80, joined=True), FLOAT32),
            Case(
                "packed int4, decoding", _routed(2, 2, 4, 64, 32, joined=True, format="int4", group_size=32), BFLOAT16
            ),
            Case("packed int4, as GPTQ", _routed(50, 4, 8, 288, 160, joined=True, **_GPTQ), FLOAT16, "large"),
            Case(
                "packed nvfp4, many tiles", _routed(700, 3, 7, 224, 352, joined=True, format="nvfp4"), BFLOAT16, "large"
            ),
            Case("packed int4, a prompt", _routed(150, 2, 3, 256, 384, joined=True, format="int4"), BFLOAT16, "large"),
            Case("many tiles", _routed(700, 3, 7, 208, 336, joined=True), HALVES, "large"),
            Case("over 2 GiB", _routed(80000, 8, 256, 4096, 2048, joined=True), BFLOAT16, "huge"),
        ],
        benchmarks=_rows(
            "4096x2048x768, 8 of 128 experts",
            "cuda",
            _routed(4096, 8, 128, 2048, 768, joined=True),
            2 * 4096 * 2048,
            128 * _EXPERT,
            2 * 32768 * _EXPERT,
        )
        + _rows(
            "4096x2880x2880, 4 of 32 experts, as gpt-oss",
            "cuda",
            _as_gpt_oss(_routed(4096, 4, 32, 2880, 2880, joined=True), limit=7.0),
            2 * 4096 * 2880,
            32 * _GPT_OSS_EXPERT,
            2 * 16384 * _GPT_OSS_EXPERT,
            without=("dense", "liger"),
        )
        + [_int4_row(tokens) for tokens in (1, 256, 4096)],
        eager=_uncompiled(reference.moe_swiglu),
        peers=[Peer("liger", _liger), Peer("dense", _on_dense_weights)],
        compare=clamped_intermediates,
    ),
    "lora_moe_swiglu": Suite(
        cases=[
            Case("both weights", _adapted(21, 2, 2, 48, 32, (16, 8)), FLOAT32 + BFLOAT16),
            Case("gate and up, decoding", _adapted(2, 2, 3, 80, 16, (3, 0)), FLOAT16),
            Case("down, trained weights", _adapted(5, 1, 2, 21, 9, (0, 18), trained=True), FLOAT32),
            Case("no tokens", _adapted(0, 2, 2, 48, 32, (16, 4)), FLOAT32),
            Case("many tiles", _adapted(400, 3, 3, 136, 272, (8, 40)), FLOAT16, "large"),
            Case("packed nf4", _adapted(3, 2, 3, 64, 32, (16, 4), format="nf4"), BFLOAT16),
            Case("packed nf4, many tiles", _adapted(400, 3, 3, 128, 320, (8, 40), format="nf4"), BFLOAT16, "large"),
            Case("gpt-oss", _as_gpt_oss(_adapted(9, 2, 2, 48, 32, (16, 8))), FLOAT32),
            Case("gpt-oss, packed", _as_gpt_oss(_adapted(3, 2, 3, 64, 32, (16, 4), format="mxfp4")), BFLOAT16),
            Case(
                "gpt-oss, packed, many tiles",
                _as_gpt_oss(_adapted(400, 3, 3, 128, 320, (8, 40), format="mxfp4")),
                BFLOAT16,
                "large",
            ),
            Case("high ranks", _adapted(600, 2, 3, 136, 72, (136, 72), trained=True), BFLOAT16, "large"),
            Case("many small groups", _adapted(300, 4, 80, 144, 80, (16, 16)), BFLOAT16, "large"),
            Case("over 2 GiB", _adapted(80000, 8, 256, 4096, 2048, (16, 16)), BFLOAT16, "huge"),
        ],
        benchmarks=_rows(
            "4096x2048x768, 8 of 128 experts, rank 16",
            "cuda",
            _adapted(4096, 8, 128, 2048, 768, (16, 16)),
            2 * 4096 * 2048,
            128 * _EXPERT,
            2 * 32768 * _EXPERT,
            passes=2,
        ),
        eager=_uncompiled(reference.lora_moe_swiglu),
        peers=[
            Peer("PEFT's sums, grouped_mm", lambda: _merging(_grouped_mm_mixture)),
            Peer("PEFT's sums, moe_swiglu", lambda: _merging(moe_swiglu)),
        ],
        compare=clamped_intermediates,
    ),
    "float8_moe_swiglu": Suite(
        cases=[
            Case("trained", _adapted(21, 2, 3, 48, 32, (0, 0), trained=True), BFLOAT16),
            Case("no tokens", _adapted(0, 2, 2, 48, 32, (0, 0)), BFLOAT16),
            Case("many tiles", _adapted(400, 3, 5, 272, 136, (0, 0), trained=True), BFLOAT16, "large"),
            Case("gpt-oss with adapters", _as_gpt_oss(_adapted(400, 3, 3, 136, 272, (8, 40))), BFLOAT16, "large"),
            Case("over 2 GiB", _adapted(80000, 8, 256, 4096, 2048, (0, 0), trained=True), BFLOAT16, "huge"),
        ],
        benchmarks=_rows(
            "16384x2048x768, 8 of 128 experts",
            "cuda",
            _adapted(16384, 8, 128, 2048, 768, (0, 0), trained=True),
            2 * 16384 * 2048,
            128 * _EXPERT,
            2 * 131072 * _EXPERT,
        ),
        eager=_uncompiled(reference.float8_moe_swiglu),
        peers=[Peer("ours in bfloat16", lambda: lora_moe_swiglu)],
        compare=chained_float8_products,
        # The reference runs its last product twice, to round each direction as the kernels do.
        same_flops=reference.lora_moe_swiglu,
    ),
}
