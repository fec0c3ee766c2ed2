"""Sample inputs and benchmarks for the linear losses."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from tilewright._ops.cross_entropy.cases import targets
from tilewright._ops.losses.pointwise.policy import grpo_policy_loss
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


def _head(
    tokens: tuple[int, ...],
    hidden: int,
    classes: int,
    *,
    ignoring: bool = True,
    bias: bool = False,
    weighted: bool = False,
    frozen: bool = False,
    parameters: torch.dtype | None = None,
    **options: Any,
) -> Callable[[Inputs], Arguments]:
    def arguments(make: Inputs) -> Arguments:
        extra = {"linear_bias": make.randn(classes, dtype=parameters)} if bias else {}
        extra |= {"weight": make.rand(classes, grad=False)} if weighted else {}
        layer = make.randn(classes, hidden, scale=2 / max(hidden, 1) ** 0.5, dtype=parameters, grad=not frozen)
        target = targets(make, classes, *tokens) if ignoring else make.randint(classes, *tokens)
        return call(make.randn(*tokens, hidden), layer, target, **extra, **options)

    return arguments


def _probabilities(make: Inputs) -> Arguments:
    target = make.tensor(make.noise(9, 30).softmax(1), grad=False)
    return call(make.randn(16, 9).T, make.randn(16, 30, scale=0.3).T, target, chunk_size=4)


def _liger() -> Callable[..., Any]:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss()
    return lambda input, linear_weight, target: loss(linear_weight, input, target)


def _grpo(function: Callable[..., Any], input: Any, linear_weight: Any, target: Any) -> Any:
    """The GRPO loss of 8 sequences from their hidden states. A peer that has the loss built in returns it at once."""
    result = function(input, linear_weight, target)
    if not result.ndim:
        return result
    logprobs = result.view(1, 8, -1)
    return grpo_policy_loss(logprobs, logprobs.detach(), advantages=_advantages(input)[None])


def _advantages(beside: Any) -> Any:
    return torch.linspace(-1, 1, 8, device=beside.device)


def _liger_grpo() -> Callable[..., Any]:
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    loss = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, loss_type="bnpo")

    def grpo(input: Any, linear_weight: Any, target: Any) -> Any:
        target = target.view(8, -1)
        return loss(input.view(*target.shape, -1), linear_weight, target, torch.ones_like(target), _advantages(input))[
            0
        ]

    return grpo


def _pytorch() -> Callable[..., Any]:
    if not hasattr(F, "linear_cross_entropy"):
        raise ImportError("torch 2.13 or newer has it")
    options = torch.nn.LinearCrossEntropyOptions()  # asks for its chunked form
    return lambda *args: F.linear_cross_entropy(*args, options=options).float()


def _row(
    device: Any, tokens: int, hidden: int, classes: int, products: int, use: str = "", **options: Any
) -> Benchmark:
    arguments, flops = _head((tokens,), hidden, classes, ignoring=False), 2 * products * tokens * hidden * classes
    return Benchmark(f"{tokens}x{hidden}x{classes}{use} +bwd", device, arguments, flops=flops, backward=True, **options)


SUITES = {
    "linear_cross_entropy": Suite(
        cases=[
            Case("chunks", _head((2, 9), 32, 200, chunk_size=8)),
            Case(
                "every option",
                _head((11,), 24, 77, bias=True, weighted=True, label_smoothing=0.1, z_loss=0.01, softcap=5.0),
                FLOAT32 + FLOAT16,
            ),
            Case("each token", _head((3, 5), 32, 200, bias=True, reduction="none", chunk_size=4), FLOAT32 + FLOAT16),
            Case("frozen weight", _head((9,), 32, 200, frozen=True, reduction="sum"), BFLOAT16),
            Case("float32 parameters", _head((9,), 32, 200, bias=True, parameters=torch.float32), HALVES),
            Case("probabilities", _probabilities, FLOAT32),
            Case("one token", _head((), 32, 200), FLOAT32),
            Case("empty batch", _head((0,), 32, 200, bias=True), BFLOAT16),
            Case("odd vocabulary", _head((40,), 16, 50257, chunk_size=24), BFLOAT16, "large"),
            Case("over 2 GiB", _head((16384,), 2048, 300000), BFLOAT16, "huge"),
        ],
        benchmarks=[_row("cuda", 16384, 2048, 128256, 3), _row("cpu", 512, 576, 49152, 3, dtype=torch.float32)],
        peers=[Peer("liger", _liger), Peer("torch chunked", _pytorch, ("cpu", "cuda"))],
        compare=rounded_intermediates,
    ),
    "linear_logprobs": Suite(
        cases=[
            Case("entropy", _head((2, 5), 32, 200, ignoring=False, temperature=0.7, return_entropy=True, chunk_size=4)),
            Case("bias", _head((7,), 24, 77, ignoring=False, bias=True), FLOAT32),
            Case("over 2 GiB", _head((16384,), 2048, 300000, ignoring=False), BFLOAT16, "huge"),
        ],
        benchmarks=[
            _row("cuda", 16384, 2048, 128256, 4, without=("liger",)),
            _row("cuda", 16384, 2048, 128256, 4, " in GRPO", adapter=_grpo),
        ],
        peers=[Peer("liger", _liger_grpo)],
        compare=rounded_intermediates,
    ),
}
