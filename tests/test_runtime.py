"""The choice of back end: explain, use_backend, the instruction-set cap, and tensors that are not plain."""

import _thread
import contextlib
import os
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright._runtime import cpu
from tilewright._runtime.layout import may_overlap
from tilewright._runtime.targets import DEFAULT, TARGETS


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


def test_explain_lists_calls_and_mixes():
    x = torch.randn(2, 8)
    seen = tw.explain(lambda: (tw.rms_norm(x), tw.rms_norm(x.double())))
    assert [(call.op, call.backend) for call in seen.calls] == [("rms_norm", "cpu"), ("rms_norm", "reference")]
    assert seen.backend == "mixed"
    assert cpu.active_isa() in str(seen)
    assert torch.equal(seen.result[0], tw.rms_norm(x))


def test_explain_of_no_op_and_of_a_result():
    assert tw.explain(torch.ones, 3).backend is None
    with pytest.raises(TypeError, match="callable"):
        tw.explain(torch.ones(3))


def test_use_backend_nests_and_unwinds():
    x = torch.randn(2, 8)
    with tw.use_backend("reference"):
        with pytest.raises(KeyError), tw.use_backend("cpu"):
            assert tw.explain(tw.rms_norm, x).backend == "cpu"
            raise KeyError
        assert tw.explain(tw.rms_norm, x).backend == "reference"
    assert tw.explain(tw.rms_norm, x).backend == "cpu"


def test_use_backend_holds_for_its_own_thread():
    with tw.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(tw.explain, tw.rms_norm, torch.randn(2, 8)).result().backend == "cpu"


def test_use_backend_refuses():
    with pytest.raises(ValueError, match="got 'gpu'"), tw.use_backend("gpu"):
        pass
    with pytest.raises(ValueError, match=r"rms_norm.*vendor"), tw.use_backend("vendor"):
        tw.rms_norm(torch.randn(2, 8))
    with pytest.raises(ValueError, match="meta device"), tw.use_backend("cpu"):
        tw.rms_norm(torch.empty(2, 8, device="meta"))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("forced_in", ["forward", "backward"])
def test_recomputation_repeats_the_forwards_back_end(native, reentrant, forced_in):
    backends = []

    def block(x):
        seen = tw.explain(tw.rms_norm, x)
        backends.append(seen.backend)
        return seen.result

    def recorded(x):
        with torch.utils.checkpoint.set_checkpoint_early_stop(False):
            return checkpoint(block, x, use_reentrant=reentrant).sum()

    x = torch.randn(4, 8, device=native.device, requires_grad=True)
    if forced_in == "forward":
        with tw.use_backend("reference"):
            loss = recorded(x)
        loss.backward()
    else:
        loss = recorded(x)
        with tw.use_backend("reference"):
            loss.backward()
    assert backends == ["reference" if forced_in == "forward" else native.backend] * 2


def test_inductor_runs_our_kernels_and_follows_use_backend(native):
    compiled = torch.compile(lambda x, weight: tw.rms_norm(x, weight), fullgraph=True, dynamic=True)
    weight = torch.randn(48, device=native.device)
    for rows in (5, 9):
        x = torch.randn(rows, 48, device=native.device)
        seen = tw.explain(compiled, x, weight)
        assert seen.backend == native.backend
        torch.testing.assert_close(seen.result, F.rms_norm(x, (48,), weight, 1e-6))
    traced = torch.compile(lambda x: tw.rms_norm(x), fullgraph=True, backend="aot_eager")
    assert tw.explain(traced, x).backend == native.backend
    with tw.use_backend("reference"):
        assert tw.explain(traced, x).backend != native.backend


def test_torch_func_and_forward_mode_take_the_reference():
    x, tangent = torch.randn(2, 3, 8)

    def stock(x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    torch.testing.assert_close(torch.func.vmap(tw.rms_norm)(x), stock(x))
    with torch.autograd.forward_ad.dual_level():
        dual = tw.rms_norm(torch.autograd.forward_ad.make_dual(x, tangent))
        derivative = torch.autograd.forward_ad.unpack_dual(dual).tangent
    torch.testing.assert_close(derivative, torch.func.jvp(stock, (x,), (tangent,))[1])


def test_a_list_that_holds_itself_is_refused():
    looped = []
    looped += [looped, looped]
    with pytest.raises(TypeError, match="rms_norm: x must not be a list that holds itself"):
        tw.rms_norm(looped)


def test_a_lazily_negated_view_keeps_its_sign():
    x = torch.randn(3, 1, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    torch.testing.assert_close(tw.rms_norm(x), F.rms_norm(x.resolve_neg(), (1,), eps=1e-6))


def test_a_plain_tensor_meets_a_dtensor(tmp_path):
    from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        x, weight = torch.randn(4, 8, requires_grad=True), torch.randn(8)
        y = tw.rms_norm(x, distribute_tensor(weight, init_device_mesh("cpu", (1,)), [Replicate()])).full_tensor()
        expected = F.rms_norm(x, (8,), weight, 1e-6)
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))
    finally:
        torch.distributed.destroy_process_group()


def test_isa_cap_and_lazy_imports():
    code = (
        "import sys, torch, tilewright as tw; print(tw.explain(tw.rms_norm, torch.ones(4)).calls[0].reason);"
        "print('triton' in sys.modules, 'transformers' in sys.modules)"
    )
    assert python(code, TILEWRIGHT_CPU_ISA="portable").stdout.split()[-3:] == ["portable", "False", "False"]
    assert "TILEWRIGHT_CPU_ISA must be one of" in python(code, TILEWRIGHT_CPU_ISA="sse9").stderr


def test_targets_pick_tiles_within_their_limits():
    table = {"sm90": 1, "amd": 2, "default": 3}
    assert [target.pick(table) for target in (TARGETS["sm90"], TARGETS["gfx942"], TARGETS["sm80"], DEFAULT)] == [
        1,
        2,
        3,
        3,
    ]
    assert (TARGETS["gfx942"].warps(2048), TARGETS["gfx1151"].warps(2048), TARGETS["gfx942"].warps(32)) == (16, 32, 1)


SLICES = st.tuples(*[st.builds(slice, st.integers(0, 3), st.integers(1, 4), st.integers(1, 2))] * 3)


@settings(max_examples=300)
@given(first=SLICES, second=SLICES, transposed=st.booleans())
def test_no_overlap_is_missed(first, second, transposed):
    whole = torch.arange(64).view(4, 4, 4)
    a, b = whole[first], (whole.mT if transposed else whole)[second]
    assert may_overlap(a, b) or set(a.flatten().tolist()).isdisjoint(b.flatten().tolist())


def test_slices_of_a_fused_tensor_are_known_to_be_apart():
    fused = torch.empty(5, 2, 8, 4)
    for a, b in (fused.unbind(1), fused[:, 0].split((6, 2), 1), fused.split((3, 2))):
        assert not may_overlap(a, b) and not may_overlap(b, a)


class OwnParameter(torch.nn.Parameter):
    pass


@pytest.mark.parametrize("how", ["subclass", "compiled", "compiled with dynamic shapes"])
@pytest.mark.parametrize("change", [lambda w: w[:0], torch.Tensor.bfloat16], ids=["shape", "dtype"])
def test_a_changed_weight_is_refused_through_the_dispatcher_too(how, change):
    torch.compiler.reset()
    weight = (OwnParameter if how == "subclass" else torch.nn.Parameter)(torch.randn(4096))
    norm = (
        tw.rms_norm if how == "subclass" else torch.compile(tw.rms_norm, backend="aot_eager", dynamic="dynamic" in how)
    )
    y = norm(torch.randn(3, 4096, requires_grad=True), weight)
    weight.data = change(weight.data)
    with pytest.raises((TypeError, ValueError), match="a tensor that was saved for the backward must have"):
        y.sum().backward()


def test_a_compiled_backward_takes_saved_tensors_in_any_layout():
    torch.compiler.reset()
    logits, target = torch.randn(6, 20, requires_grad=True), torch.randint(20, (6,))
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x.t().contiguous().t()):
        loss = torch.compile(tw.cross_entropy, backend="aot_eager", dynamic=False)(logits, target)
    torch.testing.assert_close(*(torch.autograd.grad(y, logits) for y in (loss, F.cross_entropy(logits, target))))


def test_compiled_autograd_runs_an_eager_forwards_backward():
    torch.compiler.reset()
    x = torch.randn(4, 8, requires_grad=True)
    loss, exact = tw.rms_norm(x).sin().sum(), F.rms_norm(x, (8,), None, 1e-6).sin().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(exact, x)[0])


def test_a_gradient_of_zeros_that_has_no_memory():
    x = torch.randn(3, 8, requires_grad=True)
    (tw.rms_norm(x).sgn().sum() + x.sum()).backward()
    assert x.grad.eq(1).all()


def test_a_backward_on_autograds_own_thread_ignores_what_another_thread_forced():
    x, results = torch.randn(4, 64, requires_grad=True), queue.Queue()

    def forward(backend):
        with tw.use_backend(backend) if backend else contextlib.nullcontext():
            return tw.spectral.dct(x).sum()

    def backward(loss):
        try:
            results.put(tw.explain(loss.backward))
        except Exception as error:
            results.put(error)

    for backend in ("cpu", None):  # two new threads give their nodes the same numbers
        with ThreadPoolExecutor(1) as pool:
            loss = pool.submit(forward, backend).result()
    _thread.start_new_thread(backward, (loss,))  # to Python, this looks like the thread that autograd has for a GPU
    assert [call.backend for call in results.get(timeout=60).calls] == ["vendor"]
