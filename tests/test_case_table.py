"""Every registered case, on every back end that this machine has, against float64."""

import functools

import pytest
from places import EVERYWHERE, INTERPRETER

from tilewright._runtime.registry import OPS
from tilewright._tools.accuracy import check_case, expect

# A case's back ends are listed together, and its float64 run takes longer than they do.
expected_of = functools.lru_cache(1)(expect)


def table():
    for op in OPS.values():
        for case in op.suite.cases:
            for dtype in case.dtypes:
                for where in EVERYWHERE:
                    if case.size == "small" or (case.size == "large" and where != INTERPRETER):
                        name = f"{op.name}-{case.name}-{str(dtype).removeprefix('torch.')}-{where}"
                        yield pytest.param(op, case, dtype, where, id=name.replace(" ", "_"))


@pytest.mark.parametrize(("op", "case", "dtype", "where"), list(table()))
def test_matches_float64(op, case, dtype, where, two_threads):
    options = {"repeat": where != INTERPRETER, "expected": expected_of(op, case, dtype, where.device)}
    with where.entered():
        verdict = check_case(op, case, dtype, where.device, where.backend, **options)
    assert not verdict.failures


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.vendor_part], ids=lambda op: op.name)
def test_matches_float64_around_the_vendors_part(op, native):
    for case in (case for case in op.suite.cases if case.size != "huge"):
        for dtype in case.dtypes:
            assert not check_case(op, case, dtype, native.device, None).failures, (case.name, dtype)
