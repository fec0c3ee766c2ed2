"""Sample inputs for group advantages."""

from tilewright._ops.losses.samples import mask_of
from tilewright._testing.suite import BFLOAT16, FLOAT32, Case, Suite, call

SUITES = {
    "normalize_group_advantages": Suite(
        cases=[
            Case("groups of 8", lambda make: call(make.randn(70, 8)), FLOAT32),
            Case("masked", lambda make: call(make.randn(5, 19), mask=mask_of(make, 5, 19)), BFLOAT16),
            Case("first axis", lambda make: call(make.randn(6, 3, 2), group_dim=0, eps=0.1), FLOAT32),
            Case("far from 0", lambda make: call(make.randn(2, 1500, mean=100.0, scale=0.01)), FLOAT32),
            Case("integers", lambda make: call(make.randint(2, 4, 16)), FLOAT32),
            Case("empty", lambda make: call(make.randn(3, 0)), FLOAT32),
            Case("over 2 GiB", lambda make: call(make.randn(70000000, 8)), FLOAT32, "huge"),
        ]
    )
}
