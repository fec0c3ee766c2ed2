"""The Hopper kernels, on calls far smaller than those that reach them by default."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from places import GPUS, ON_HOPPER

import tilewright as tw
from tilewright._ops.attention import cases
from tilewright._testing.suite import HALVES

pytestmark = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")


@pytest.fixture(autouse=True)
def reaches_the_hopper_kernels(monkeypatch):
    from tilewright._ops.attention import gpu_portable, gpu_portable_backward, tuning

    def portable(*arguments, **options):
        raise AssertionError("the call took a portable kernel")

    monkeypatch.setattr(tuning, "HOPPER_FROM", 1)
    monkeypatch.setattr(gpu_portable, "forward", portable)
    monkeypatch.setattr(gpu_portable_backward, "backward", portable)


def projected(make):
    q, k, v = make.randn(3, 1000, 24, 128).transpose(1, 2).split((16, 4, 4), 1)
    return (q, k, v), {"is_causal": True}


@pytest.mark.parametrize(
    "arguments",
    [
        projected,
        cases.dense(2, (4, 2), (130, 700), 128),
        cases.dense(1, (2, 2), (200, 1000), 128, is_causal=True),
        cases.dense(1, (4, 1), (1000, 650), 96, 128, window=(300, 17), causal_align="bottom_right", return_lse=True),
        cases.dense(2, (8, 2), (700, 700), 64, is_causal=True),
        cases.dense(1, (2, 2), (500, 500), 128, is_causal=True, softcap=5.0),
        cases.dense(1, (2, 2), (700, 900), 192, 128, is_causal=True),
        cases.dense(2, (4, 2), (700, 500), 64, is_causal=True, causal_align="bottom_right", sinks=cases.sinks(4)),
    ],
)
@pytest.mark.parametrize("dtype", HALVES)
def test_padded(arguments, dtype):
    GPUS[0].check("attention", arguments, dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_packed(dtype):
    arguments = cases.packed(
        (300, 0, 1, 699, 500), (4, 2), 128, (300, 20, 257, 0, 130), 5, is_causal=True, return_lse=True
    )
    GPUS[0].check("attention_varlen", arguments, dtype)


def test_packed_latent_heads_with_sinks():
    lengths, options = (300, 0, 1, 699), {"sinks": cases.sinks(4, torch.float32), "return_lse": True}
    arguments = cases.packed(lengths, (4, 2), 176, (300, 20, 257, 0), 5, 96, is_causal=True, **options)
    GPUS[0].check("attention_varlen", arguments, torch.bfloat16)


def test_nan_stays_in_its_own_sequence():
    x = torch.randn(3, 505, 2, 128, device="cuda", dtype=torch.bfloat16)
    x[:, 200:300] = x[:, 500:] = math.nan
    bounds = torch.tensor([0, 200, 300, 500], device="cuda", dtype=torch.int32)
    out = tw.attention_varlen(*x.requires_grad_(), bounds, bounds, 200, 200)
    for result in (out, *torch.autograd.grad(out, x, torch.ones_like(out))[0]):
        assert result.isnan().flatten(1).any(1).nonzero().flatten().tolist() == list(range(200, 300))


def test_a_cuda_graph_replays_with_the_same_bits():
    x = torch.randn(3, 2, 40, 512, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def step():
        with tw.use_backend("triton"):
            out = tw.attention(*x, is_causal=True)
        return out.detach(), torch.autograd.grad(out, x, out)[0]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        assert all(map(torch.equal, results, step()))


def test_an_infinite_first_query_shows_and_a_blind_row_stays_zero():
    q, k, v = torch.randn(3, 1, 2, 300, 128, device="cuda", dtype=torch.bfloat16)
    q[:, :, 0, 0], k[..., 0] = math.inf, -1.0
    with tw.use_backend("triton"):
        out = tw.attention(q, k, v, is_causal=True)
        blind = tw.attention(q, k[:, :, :200], v[:, :, :200], is_causal=True, causal_align="bottom_right")
    assert out[:, :, 0].isnan().all() and out[:, :, 1:].isfinite().all()
    assert not blind[:, :, :100].any() and blind[:, :, 100:].any(-1).all()


def test_the_backward_runs_on_a_thread_that_has_no_context():
    x = torch.randn(3, 1, 2, 300, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def step():
        with tw.use_backend("triton"):
            out = tw.attention(*x, is_causal=True)
        return torch.autograd.grad(out, x, out)[0]

    with torch.autograd.set_multithreading_enabled(False):
        expected = step()
    assert torch.equal(step(), expected)
    with ThreadPoolExecutor(1) as fresh:
        assert torch.equal(fresh.submit(step).result(), expected)
