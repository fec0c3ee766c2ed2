"""What only the delta rule's C++ has: its chunks and panels, its ways to divide a call, and its float32 accuracy."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from places import EVERYWHERE

import tilewright as tw
from tilewright._ops.gated_delta import peers, reference
from tilewright._ops.gated_delta.cases import Shape, resets, sample
from tilewright._testing.suite import FLOATS, Inputs

ISAS = [place for place in EVERYWHERE if place.backend == "cpu"]
on_each_isa = pytest.mark.parametrize("isa", ISAS, ids=str)
NAMES = "out", "final", "dq", "dk", "dv", "dg", "dbeta", "dinitial"


def results(function, arguments, dtype=torch.float32, *, widen=False):
    """The output, the final state and every gradient."""
    make = Inputs(dtype, "cpu", widen=widen)
    args, options = arguments(make)
    outputs = function(*args, **options)
    incoming = [make.noise(*x.shape).to(dtype).to(x.dtype) for x in outputs]
    return *outputs, *torch.autograd.grad(outputs, (*args, options["initial_state"]), incoming)


def error(result, exact):
    """In units of float32's last place at the largest value."""
    return ((result - exact).abs().max() / exact.abs().max().clamp(min=1e-300)).item() / 2**-23


HARD = {
    "strong decay": {"decay": lambda noise: noise - 20},
    "resets": {"decay": resets},
    "no decay": {"decay": torch.zeros_like},
    "equal keys": {"decay": torch.zeros_like, "strength": lambda noise: (noise + 5).sigmoid(), "spread": 0.01},
    "no writes": {"strength": torch.zeros_like},
    "reflections": {"decay": torch.zeros_like, "strength": lambda noise: torch.full_like(noise, 2)},
}


@pytest.mark.parametrize("name", HARD)
def test_float32_is_as_accurate_as_pytorchs(name):
    arguments = sample(Shape(1, 150, 1, 2, 64, 64), state=True, **HARD[name])
    exact = results(reference.gated_delta_rule, arguments, widen=True)
    # Nothing damps the errors of reflections, and in any chunked form they are half as large again.
    eager = results(peers.chunked if name == "reflections" else reference.gated_delta_rule, arguments)
    for isa in ISAS:
        with isa.entered():
            ours = results(tw.gated_delta_rule, arguments)
        for what, result, theirs, right in zip(NAMES, ours, eager, exact, strict=True):
            assert error(result, right) <= max(2 * error(theirs, right), 8), (isa, what)


@on_each_isa
@given(
    lengths=st.lists(st.sampled_from([0, 1, 5, 12, 13, 16, 17, 64, 65, 100]), min_size=1, max_size=2),
    heads=st.sampled_from([(1, 1), (1, 3), (2, 4)]),
    widths=st.tuples(st.integers(2, 50), st.integers(1, 170)),
    dtype=st.sampled_from(FLOATS),
    state=st.booleans(),
    normalize=st.booleans(),
)
def test_any_lengths_and_widths(isa, lengths, heads, widths, dtype, state, normalize):
    bounds = list(itertools.accumulate([1, *lengths]))
    shape = Shape(1, bounds[-1] + 2, *heads, *widths)
    isa.check("gated_delta_rule", sample(shape, bounds=bounds, state=state, normalize=normalize), dtype)


@on_each_isa
@pytest.mark.parametrize("bounds", [[0, 200], [0, 129], [3, 195, 195, 200, 280, 300]], ids=str)
def test_bits_do_not_depend_on_the_thread_count(isa, bounds, two_threads):
    """One thread takes each key head whole. More divide some by columns, and their backward by segments."""
    arguments = sample(Shape(1, bounds[-1], 3, 6, 24, 70), bounds=bounds, state=True)
    found = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        with isa.entered():
            found.append(results(tw.gated_delta_rule, arguments))
    assert all(torch.equal(a, b) for other in found[1:] for a, b in zip(found[0], other, strict=True))


@on_each_isa
@pytest.mark.parametrize("tokens", [6, 40])
@pytest.mark.parametrize("poisoned", range(5), ids=["q", "k", "v", "g", "beta"])
def test_a_nan_reaches_the_outputs_that_the_recurrence_gives_it_to(isa, tokens, poisoned):
    args, options = sample(Shape(1, tokens, 2, 2), state=True, grad=False)(Inputs(torch.float32, "cpu"))
    args[poisoned][0, tokens // 2].view(-1)[0] = torch.nan
    with isa.entered():
        ours = tw.gated_delta_rule(*args, **options)
    assert ours[0].isnan().any()
    torch.testing.assert_close(ours, reference.gated_delta_rule(*args, **options), equal_nan=True)


@on_each_isa
@pytest.mark.parametrize("tokens", [1, 40])
def test_subnormals_come_back_after_a_call(isa, tokens):
    with isa.entered():
        results(tw.gated_delta_rule, sample(Shape(1, tokens), state=True))
    assert (torch.tensor(2.0**-126) / 4).item() == 2.0**-128
