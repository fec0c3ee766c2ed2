"""Sample inputs and benchmarks for the row losses."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.losses.arguments import reduce, widen
from tilewright._ops.losses.samples import ROWS, WIDTH, basics, mask_of, sample, timed
from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, HALVES, Case, Inputs, Suite, call


def _logits(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return (make.randn(*shape, scale=3.0),)


def _classified(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return *_logits(make, *shape), make.randint(shape[-1], *shape[:-1])


def _log_and_probs(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return make.tensor(make.noise(*shape).log_softmax(-1)), make.tensor(make.noise(*shape).softmax(-1))


def _two_probs(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return tuple(make.tensor(make.noise(*shape).softmax(-1)) for _ in range(2))


def _signed_pair(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return make.randn(*shape), make.randn(*shape), make.tensor(make.noise(*shape[:-1]).sign(), dtype=torch.int64)


def _soft_pair(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return make.randn(*shape), make.randn(*shape), make.rand(*shape[:-1])


def _triple(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return make.randn(*shape), make.randn(*shape), make.randn(*shape)


def _scored(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return make.randn(*shape), make.randn(*shape[:-1])


def _noised(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return *_triple(make, *shape), make.randn(shape[0], mean=1.0, scale=0.1)


def _strided_triple(make: Inputs) -> Any:
    return call(make.randn(7, 80)[:, 8:48], make.randn(40, 7).T, make.randn(40), reduction="none")


def _mixed_pair(make: Inputs) -> Any:
    return call(make.randn(5, 300), make.randn(5, 300, dtype=torch.float32, grad=False), mask_of(make, 5), 25.0)


def _focal(logits: Tensor, targets: Tensor, gamma: float = 2.0, alpha: Any = 1.0, reduction: str = "mean") -> Tensor:
    log_p = widen(logits).log_softmax(-1).gather(-1, targets.long()[..., None])[..., 0]
    weight = alpha[targets] if isinstance(alpha, Tensor) else alpha
    return reduce(-weight * (1 - log_p.exp()) ** gamma * log_p, reduction)


def _js(p: Tensor, q: Tensor, reduction: str = "mean") -> Tensor:
    p, q = widen(p), widen(q)
    middle = (p + q) / 2
    return reduce((p.xlogy(p / middle) + q.xlogy(q / middle)).sum(-1) / 2, reduction)


SUITES = {
    "z_loss": Suite(
        cases=[
            Case("mean", sample(_logits, 2, 35, 56), FLOAT32),
            Case("one axis", sample(_logits, 1000, reduction="none"), FLOAT16),
            Case("8192 columns", sample(_logits, 3, 8192, reduction="sum"), BFLOAT16),
            Case("empty batch", sample(_logits, 0, 40), FLOAT32),
            Case("many pieces", sample(_logits, 3, 1000003), FLOAT32, "large"),
            Case("over 2 GiB", sample(_logits, 9000000, 64), FLOAT32, "huge"),
            Case("70000 rows", sample(_logits, 70000, 40), FLOAT32, "large"),
        ],
        benchmarks=timed(sample(_logits, ROWS, WIDTH), 3),
    ),
    "focal_loss": Suite(
        cases=[
            *basics(_classified, alpha=0.25),
            Case("class weights", lambda make: call(*_classified(make, 30, 7), 0.5, make.rand(7)), FLOAT32),
            Case("split rows", sample(_classified, 5, 9001, gamma=0.0, reduction="none"), FLOAT16),
            Case("over 2^31 elements", sample(_classified, 20000, 128256), BFLOAT16, "huge"),
        ],
        benchmarks=timed(sample(_classified, 256, 131072), 3, "256x131072"),
        eager=_focal,
    ),
    "kl_divergence": Suite(basics(_log_and_probs), timed(sample(_log_and_probs, ROWS, WIDTH), 6)),
    "js_divergence": Suite(basics(_two_probs), timed(sample(_two_probs, ROWS, WIDTH), 6), eager=_js),
    "cosine_embedding_loss": Suite(
        cases=[
            *basics(_signed_pair, margin=0.05),
            Case("768 columns", sample(_signed_pair, 6, 768), HALVES),
            Case("split rows", sample(_signed_pair, 5, 8200, margin=-0.5, reduction="sum"), FLOAT32),
            Case("streamed", sample(_signed_pair, 66000, 64), FLOAT32, "large"),
        ],
        benchmarks=timed(sample(_signed_pair, 32768, 1024), 6, "32768x1024"),
    ),
    "contrastive_loss": Suite(
        cases=[
            *basics(_soft_pair, margin=10.0),
            Case("mixed dtypes", _mixed_pair, FLOAT16),
            Case("no columns", lambda make: call(make.randn(3, 0), make.randn(3, 0), mask_of(make, 3)), FLOAT32),
        ],
        benchmarks=timed(sample(_soft_pair, 32768, 1024, margin=50.0), 6, "32768x1024"),
    ),
    "triplet_loss": Suite(
        cases=[*basics(_triple), Case("strided", _strided_triple, FLOAT32)],
        benchmarks=timed(sample(_triple, 262144, 128), 9, "262144x128"),
    ),
    "implicit_score_matching_loss": Suite(basics(_scored), timed(sample(_scored, ROWS, WIDTH), 3)),
    "denoising_score_matching_loss": Suite(
        cases=[*basics(_noised), Case("one sigma", sample(_triple, 5, 13, sigma=0.3), BFLOAT16)],
        benchmarks=timed(sample(_noised, ROWS, WIDTH), 9),
    ),
}
