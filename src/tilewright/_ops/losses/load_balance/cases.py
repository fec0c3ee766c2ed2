"""Sample inputs for the load-balancing loss."""

from torch import Tensor

from tilewright._ops.losses.samples import sample, timed
from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Case, Inputs, Suite


def _probs(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return (make.tensor(make.noise(*shape).softmax(-1)),)


def _assigned(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    return *_probs(make, *shape), make.randint(shape[-1], *shape[:-1])


SUITES = {
    "load_balance_loss": Suite(
        cases=[
            Case("layers", sample(_probs, 3, 50, 8), FLOAT32),
            Case("many tokens, with ties", sample(_probs, 700, 64), BFLOAT16),
            Case("assigned", sample(_assigned, 2, 2, 33, 5, reduction="none"), FLOAT16),
            Case("many experts", sample(_probs, 5, 1030), FLOAT32),
            Case("no tokens", sample(_probs, 2, 0, 8, reduction="sum"), FLOAT32),
            Case("over 2^31 elements", sample(_probs, 34000000, 64), BFLOAT16, "huge"),
        ],
        # One pass: every token has the same gradient, which comes back as a view.
        benchmarks=timed(sample(_probs, 16, 32768, 64), 1, "16x32768x64"),
    )
}
