"""Replayed calls give what the full path gives, and only calls that may be replayed are."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright._runtime.cases import Inputs
from tilewright._runtime.registry import OPS
from tilewright._runtime.replay import CALLS_BEFORE_WATCHING
from tilewright._tools.accuracy import run_case, same_bits

REPLAYABLE = [op for op in OPS.values() if hasattr(op.function, "replays")]


def warmed(function, *args, **kwargs):
    for _ in range(CALLS_BEFORE_WATCHING + 1):
        result = function(*args, **kwargs)
    return result


@pytest.mark.parametrize("op", REPLAYABLE, ids=lambda op: op.name)
@pytest.mark.parametrize("grad", [False, True])
def test_every_small_case_replays_on_new_values(native, op, grad):
    op.function.replays.clear()
    for case in (case for case in op.suite.cases if case.size == "small"):

        def run(seed, case=case):
            return run_case(op.function, case, Inputs(case.dtypes[0], native.device, seed=seed, grad=grad))[0]

        warmed(run, 0)
        replayed, planned = run(1), tw.explain(run, 1).result
        assert all(same_bits(replayed[name], planned[name]) for name in planned), case.name
    assert grad or any(op.function.replays.values())


def test_a_different_call_is_not_mistaken_for_a_replayed_one(native):
    x, weight = torch.randn(8, 8, device=native.device), torch.randn(8, device=native.device)
    warmed(tw.rms_norm, x, weight, 1e-6)
    shifted = torch.randn(65, device=native.device)[1:].view(8, 8)
    for other, eps in ((x.T, 1e-6), (shifted, 1e-6), (x, 0.5), (x[:5], 1e-6)):
        torch.testing.assert_close(tw.rms_norm(other, weight, eps), F.rms_norm(other, (8,), weight, eps))
    assert tw.rms_norm(x.clone().requires_grad_(), weight, 1e-6).requires_grad
    assert tw.explain(tw.rms_norm, x, weight, 1e-6).backend == native.backend
    with pytest.raises(TypeError):
        tw.rms_norm(x.int(), weight, 1e-6)


def test_repeated_arguments_and_out(native):
    a, b = torch.randn(2, 4, 8, device=native.device).clone().unbind()
    warmed(tw.silu_and_mul, a, a)
    torch.testing.assert_close(tw.silu_and_mul(a, b), F.silu(a) * b)
    out = warmed(tw.silu_and_mul, a, b, out=torch.empty_like(a))
    version = out._version
    torch.testing.assert_close(tw.silu_and_mul(b, a, out=out), F.silu(b) * a)
    assert out._version > version
