"""Replayed calls give what the full path gives, and only calls that may be replayed are."""

import collections
import dataclasses
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import tilewright as tw
from tilewright._runtime.by_layout import by_layout
from tilewright._runtime.registry import OPS
from tilewright._runtime.replay import CALLS_BEFORE_WATCHING, _as_replay, _replay, replayable
from tilewright._testing.comparison import same_bits
from tilewright._testing.suite import Inputs
from tilewright._tools.accuracy import run_case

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


def test_tensors_inside_a_launchs_records_are_the_new_calls():
    record, seen = collections.namedtuple("record", "inner size"), []
    old, new = torch.zeros(1), torch.ones(1)
    descriptor = dataclasses.make_dataclass("descriptor", ["base", "shape"])
    steps = [(seen.append, (record((old, None), 3),), None), (seen.append, (descriptor(old, [1]),), None)]
    _replay({_replay({}, (old,), {}): _as_replay((old,), steps, old)}, (new,), {})
    assert type(seen[0]) is record and seen[0].inner[0] is new and seen[0].size == 3
    assert type(seen[1]) is descriptor and seen[1].base is new and seen[1].shape == [1]
    for stranger in ((new,), [old]):
        with pytest.raises(KeyError):
            _as_replay((old,), [(seen.append, (stranger,), None)], old)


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


def test_a_call_with_gradients_goes_straight_to_its_node(native, monkeypatch):
    x, weight, other = (torch.randn(shape, device=native.device, requires_grad=True) for shape in ((3, 8), 8, (3, 8)))
    warmed(tw.rms_norm, x, weight, 1e-3)
    monkeypatch.setattr(OPS["rms_norm"], "choose", None)
    ours, theirs = tw.rms_norm(other, weight, 1e-3), F.rms_norm(other, (8,), weight, 1e-3)
    torch.testing.assert_close(*(torch.autograd.grad(y, (other, weight), x) for y in (ours, theirs)))


def test_repeated_arguments_and_out(native):
    a, b = torch.randn(2, 4, 8, device=native.device).clone().unbind()
    warmed(tw.silu_and_mul, a, a)
    torch.testing.assert_close(tw.silu_and_mul(a, b), F.silu(a) * b)
    out = warmed(tw.silu_and_mul, a, b, out=torch.empty_like(a))
    version = out._version
    torch.testing.assert_close(tw.silu_and_mul(b, a, out=out), F.silu(b) * a)
    assert out._version > version


def test_a_replayed_call_refuses_a_freed_storage(native):
    whole = torch.randn(3, 64, device=native.device)
    x = whole[1:]
    warmed(tw.rms_norm, x)
    whole.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^rms_norm: x must lie inside its storage"):
        tw.rms_norm(x)


def assert_no_mode_is_on():
    assert not torch._C._len_torch_dispatch_stack()
    assert not is_in_torch_dispatch_mode()


def test_ctrl_c_at_any_line_of_a_watched_call_leaves_no_trace():
    x = torch.randn(3, 24)
    for interrupted in itertools.count():
        lines = itertools.count()

        def trace(frame, event, argument, lines=lines, interrupted=interrupted):
            if next(lines) == interrupted:
                raise KeyboardInterrupt
            return trace

        eps = 1e-6 * (interrupted + 1)  # a signature of its own
        for _ in range(CALLS_BEFORE_WATCHING - 1):
            tw.rms_norm(x, None, eps)
        try:
            sys.settrace(trace)
            tw.rms_norm(x, None, eps)
            break
        except KeyboardInterrupt:
            assert_no_mode_is_on()
        finally:
            sys.settrace(None)
        torch.testing.assert_close(warmed(tw.rms_norm, x, None, eps), F.rms_norm(x, (24,), None, eps))
    assert interrupted > 50


def test_threads_that_watch_at_once_leave_no_trace():
    inside = [threading.Event(), threading.Event()]
    first_has_left = threading.Event()

    @replayable
    def overlap(turn):
        if torch._C._len_torch_dispatch_stack():
            inside[turn].set()
            assert (first_has_left if turn else inside[1]).wait(30)

    def first():
        warmed(overlap, 0)
        first_has_left.set()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(first)
        assert inside[0].wait(30)
        warmed(overlap, 1)
        running.result()
    assert_no_mode_is_on()


def test_a_decision_is_made_once_for_each_layout(native):
    made = []
    decide = by_layout(lambda x, rest: made.append(x) or len(made))
    x = torch.zeros(64, device=native.device)[:16].view(4, 4)
    assert [decide(x, (x, 1)), decide(x + 1, (x.clone(), 1))] == [1, 1]
    unaligned = x.as_strided((4, 4), (4, 1), 1)
    others = [(x.T, (x, 1)), (x.half(), (x, 1)), (unaligned, (x, 1)), (x, (x[:2], 1)), (x, (x, 2)), (x, [x]), (x, [x])]
    assert [decide(*arguments) for arguments in others] == [2, 3, 4, 5, 6, 7, 8]
