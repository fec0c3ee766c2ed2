"""Every registered case, on every back end that this machine has, against float64."""

import pytest
from places import EVERYWHERE, INTERPRETER

from tilewright._runtime.registry import OPS
from tilewright._tools.accuracy import check_case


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
    with where.entered():
        verdict = check_case(op, case, dtype, where.device, where.backend, repeat=where != INTERPRETER)
    assert not verdict.failures


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.vendor_part], ids=lambda op: op.name)
def test_matches_float64_around_the_vendors_part(op, native):
    for case in (case for case in op.suite.cases if case.size != "huge"):
        for dtype in case.dtypes:
            assert not check_case(op, case, dtype, native.device, None).failures, (case.name, dtype)
