"""Every case of every op and block, on every back end that this machine has, against float64."""

import functools
from contextlib import nullcontext

import pytest
from places import EVERYWHERE, INTERPRETER, NATIVE

from tilewright._runtime.cpu import USABLE_ISAS
from tilewright._tools import catalog
from tilewright._tools.accuracy import check_case, expect
from tilewright._tools.output import dtype_name

SUBJECTS = catalog.subjects()
# The portable build shares its loops with the other instruction sets. `verify` gives it the large cases too.
SLOW = [INTERPRETER, *(each for each in EVERYWHERE if each.name == "portable" and len(USABLE_ISAS) > 1)]


# A case's back ends are listed together, and its float64 run takes longer than they do.
@functools.lru_cache(1)
def expected_of(name, case, dtype, device):
    return expect(SUBJECTS[name], case, dtype, device)


def places_of(op, case):
    """Each place with its back end forced, and with the op's own choice where a part may be the vendor's."""
    forced = [each for each in EVERYWHERE if case.size == "small" or each not in SLOW]
    chosen = NATIVE if op.composed or op.has_vendor_part else []
    both = [*((each, each.backend) for each in forced), *((each, None) for each in chosen)]
    return sorted(both, key=lambda pair: pair[0].device)


def table():
    for op in SUBJECTS.values():
        for case in (case for case in op.suite.cases if case.size != "huge"):
            for dtype in case.dtypes:
                for where, backend in places_of(op, case):
                    name = f"{op.name}-{case.name}-{dtype_name(dtype)}-{where}{'' if backend else '-default'}"
                    marks = [pytest.mark.large] * (case.size == "large")
                    yield pytest.param(op, case, dtype, where, backend, id=name.replace(" ", "_"), marks=marks)


@pytest.mark.parametrize(("op", "case", "dtype", "where", "backend"), list(table()))
def test_matches_float64(op, case, dtype, where, backend, two_threads):
    repeat = where != INTERPRETER if backend else op.composed
    expected = expected_of(op.name, case, dtype, where.device)
    with where.entered() if backend else nullcontext():
        verdict = check_case(op, case, dtype, where.device, backend, repeat=repeat, expected=expected)
    assert not verdict.failures
