"""How results are judged, and a suite that brings its own comparison."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright._testing.comparison import (
    Comparison,
    Expected,
    clamped_intermediates,
    rounded_intermediates,
    rounded_once,
    same_bits,
)
from tilewright._testing.suite import BFLOAT16, FLOATS, Case, Suite, call
from tilewright._tools.accuracy import check_case
from tilewright._tools.catalog import Subject

VALUES = st.sampled_from([0.0, 0.3, -7.1, 1e5, math.inf, -math.inf, math.nan])  # 1e5 overflows float16


def expected(exact, eager, case_dtype=None):
    return Expected("output 0", eager.shape, eager.dtype, exact, eager, case_dtype or eager.dtype, call)


@settings(max_examples=300)
@given(st.lists(st.tuples(VALUES, st.none() | VALUES, VALUES), min_size=1, max_size=3), st.sampled_from(FLOATS))
def test_errors_match_a_count_value_by_value(rows, dtype):
    rows = [(exact, exact if ours is None else ours, eager) for exact, ours, eager in rows]
    exact, ours, eager = torch.tensor(rows, dtype=torch.float64).T
    ours, eager = ours.to(dtype), eager.to(dtype)
    errors, eager_errors, sizes = [0.0], [0.0], [0.0]
    for right, rounded, found, theirs in zip(*(t.tolist() for t in (exact, exact.to(dtype), ours, eager)), strict=True):
        if math.isfinite(rounded):
            errors.append(abs(found - right) if math.isfinite(found) else math.inf)
            eager_errors.append(abs(theirs - right) if math.isfinite(theirs) else 0.0)
            sizes.append(abs(right))
        else:
            errors.append(0.0 if str(found) == str(rounded) else math.inf)
    known = expected(exact, eager)
    assert (known.error_of(ours), known.eager_error, known.largest) == (max(errors), max(eager_errors), max(sizes))


@pytest.mark.parametrize("unit", [1.0, 1j], ids=["real", "complex"])
def test_twice_eagers_error_is_allowed_above_a_floor(unit):
    exact = torch.tensor([4.0, 1.0], dtype=torch.float64) * unit
    near, far = (torch.tensor([4.0, value]) * unit for value in (1.0, 1.25))
    assert rounded_once(far, expected(exact, far)) == (0.25, 0.5)
    assert rounded_once(far, expected(exact, near, torch.bfloat16)) == (0.25, 8 * 2**-23 * 4)
    assert rounded_intermediates(far, expected(exact, near, torch.bfloat16)) == (0.25, 1.5 * 2**-7 * 4)


def test_a_value_that_crossed_a_clamp_does_not_excuse_all_the_others():
    exact = torch.ones(400, dtype=torch.float64)
    eager, crossed_elsewhere = (exact.bfloat16().index_fill(0, torch.tensor(index), 0.5) for index in (3, 7))
    known, halved = expected(exact, eager), exact.bfloat16() / 2
    assert clamped_intermediates(crossed_elsewhere, known).passed
    assert rounded_intermediates(halved, known).passed
    assert not clamped_intermediates(halved, known).passed


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e5m2, torch.float64, torch.complex64, torch.complex128])
def test_same_bits_sees_signs_and_not_layouts(dtype):
    values = torch.tensor([[0.0, math.nan, 1.0], [2.0, 3.0, 4.0]])
    x, other_zero = values.to(dtype), values.where(values != 0, -0.0).to(dtype)
    assert same_bits(x.T, x.T.contiguous())
    assert same_bits(x[0, 1].expand(3), x[0, [1, 1, 1]])
    assert not same_bits(x, other_zero)
    assert not same_bits(x, x.view(3, 2))


def test_a_suite_brings_its_own_comparison():
    def any_largest(tokens, expected):
        (logits,), _ = expected.arguments()
        assert logits.dtype == torch.float64
        return Comparison((logits.amax(1) - logits.gather(1, tokens[:, None])[:, 0]).max().item(), 0.0)

    def failures(choose, **options):
        case = Case("ties", lambda make: call(make.tensor([[1.0, 3.0, 3.0], [5.0, 2.0, 5.0]])), BFLOAT16)
        subject = Subject("greedy", choose, lambda logits: logits.argmax(1), Suite([case], **options), __name__)
        return check_case(subject, case, torch.bfloat16, "cpu", None).failures

    def last_largest(logits):
        return 2 - logits.flip(1).argmax(1)

    assert failures(last_largest) == ["output 0: error inf, allowed 0"]
    assert failures(last_largest, compare=any_largest) == []
    assert failures(lambda logits: logits.argmin(1), compare=any_largest) == ["output 0: error 3, allowed 0"]
