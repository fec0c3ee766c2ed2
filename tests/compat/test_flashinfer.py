"""FlashInfer's signatures, and its norms, activations, RoPE and page functions against float64."""

import inspect
import json
import math
import operator
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.compat import flashinfer

SIGNATURES = json.loads((Path(__file__).parents[1] / "fixtures/flashinfer_0.6.3_signatures.json").read_text())


def assert_close(result, exact):
    assert result.dtype == torch.float16
    torch.testing.assert_close(result.double(), exact, rtol=1e-3, atol=1e-3)


def halves(*shape, device):
    return torch.randn(shape, device=device).half()


def ints(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_is_flashinfers(name):
    function = operator.attrgetter(name)(flashinfer)
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    assert str(inspect.Signature(bare)) == SIGNATURES[name]
    assert operator.attrgetter(name.partition(".")[2])(flashinfer) is function


@pytest.mark.parametrize(("prefix", "offset"), [("", 0), ("gemma_", 1)])
def test_rms_norms(native, prefix, offset):
    x, residual = halves(2, 5, 128, device=native.device)[..., :111]
    weight = torch.nn.Parameter(halves(111, device=native.device))

    def exact(x):
        return F.rms_norm(x, (111,), weight.detach().double() + offset, 1e-6)

    out = torch.empty_like(x)
    seen = tw.explain(getattr(flashinfer, f"{prefix}rmsnorm"), x, weight, out=out, enable_pdl=True)
    assert seen.result is out and seen.backend == native.backend
    assert_close(out, exact(x.double()))
    total = x.double() + residual.double()
    assert getattr(flashinfer, f"{prefix}fused_add_rmsnorm")(x, residual, weight) is None
    assert_close(residual, total)
    assert_close(x, exact(total))


def test_layernorm(native):
    x, (weight, bias) = halves(5, 128, device=native.device), torch.randn(2, 128, device=native.device)
    x *= 1e-3  # so that the default eps matters
    assert_close(
        flashinfer.layernorm(x, weight, bias), F.layer_norm(x.double(), (128,), weight.double(), bias.double(), 1e-6)
    )


@pytest.mark.parametrize(
    ("name", "activation"), [("silu", F.silu), ("gelu", F.gelu), ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"))]
)
def test_activations(native, name, activation):
    x, function = torch.randn(2, 3, 128, device=native.device), getattr(flashinfer, f"{name}_and_mul")
    out = torch.empty_like(x[..., :64])
    assert function(x, out) is out
    torch.testing.assert_close(out, (activation(x[..., :64].double()) * x[..., 64:]).float())


def rotated(x, angles, interleave):
    """By complex multiplication. angles: (tokens, pairs)."""
    x, pairs = x.double().clone(), angles.shape[1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleave else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles[:, None])
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def llama31_frequency(frequency):
    periods = 8192 * frequency / math.tau
    return frequency if periods > 4 else frequency / 8 if periods < 1 else frequency * (1 + 7 * (periods - 1) / 3) / 8


@pytest.mark.parametrize("inplace", ["", "_inplace"])
@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize(
    "name", ["rope", "rope_pos_ids", "llama31_rope", "llama31_rope_pos_ids", "rope_with_cos_sin_cache"]
)
def test_rope(native, name, interleave, inplace):
    device = native.device
    qkv = halves(6, 8, 64, device=device)
    q, k, before = qkv[:, :4], qkv[:, 4:6], qkv.clone()
    positions = ints(900, 901, 5, 6, 7, 8, device=device)
    rates = [llama31_frequency(5e5 ** (-i / 16)) if "llama" in name else 1e4 ** (-i / 16) for i in range(16)]
    table = torch.outer(torch.arange(1000.0).double(), torch.tensor(rates, dtype=torch.float64)).to(device)

    function = getattr(flashinfer, f"apply_{name}{inplace}")
    if "cache" in name:
        cache = torch.cat((table.cos(), table.sin()), 1).float()
        results = function(positions, q.flatten(1), k.flatten(1), 64, cache, is_neox=not interleave)
    else:
        where = [positions] if "pos_ids" in name else [ints(0, 2, 2, 6, device=device), ints(900, 33, 5, device=device)]
        results = function(q, k, *where, rotary_dim=32, interleave=interleave)
    assert (results is None) == bool(inplace)
    assert torch.equal(qkv[:, 6 if inplace else 0 :], before[:, 6 if inplace else 0 :])
    for result, x in zip(results or (q, k), (before[:, :4], before[:, 4:6]), strict=True):
        assert_close(result.reshape(x.shape), rotated(x, table[positions], interleave))


@pytest.mark.parametrize("position", [-1, 4])
def test_a_position_outside_the_cos_sin_cache(native, position):
    x, cache = halves(2, 64, device=native.device), torch.ones(4, 64, device=native.device)
    arguments = (ints(0, position, device=native.device), x, x, 64, cache)
    if native.device == "cpu":
        with pytest.raises(IndexError, match=f"positions must be between 0 and 3; got {position}"):
            flashinfer.apply_rope_with_cos_sin_cache(*arguments)
    else:
        assert flashinfer.apply_rope_with_cos_sin_cache(*arguments)[0].isnan().all(1).tolist() == [False, True]


def test_lengths_and_positions(native):
    device = native.device
    lengths = flashinfer.get_seq_lens(ints(0, 3, 3, 4, device=device), ints(2, 0, 4, device=device), 4)
    assert lengths.tolist() == [10, 0, 4] and lengths.dtype == torch.int32
    kept = torch.empty(6, dtype=torch.int32, device=device)
    requests, positions = flashinfer.get_batch_indices_positions(ints(0, 2, 2, 5, device=device), lengths, 6, kept)
    assert requests is kept and positions.dtype == torch.int32
    assert (requests.tolist(), positions.tolist()) == ([0, 0, 2, 2, 2, -1], [8, 9, 1, 2, 3, 0])


def paging(device):
    """Two requests, with pages 4 and 1, and 3."""
    return ints(4, 1, 3, device=device), ints(0, 2, 3, device=device), ints(1, 2, device=device)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(
    ("pair", "dtype"), [(False, torch.float16), (True, torch.float16), (False, torch.float8_e4m3fn)]
)
def test_append(native, layout, pair, dtype):
    device = native.device
    new = torch.randn(4, 2, 3, 64, device=device).to(dtype)
    cache = torch.zeros((5, 2, 4, 3, 64) if layout == "NHD" else (5, 2, 3, 4, 64), dtype=dtype, device=device)
    where = ints(0, 0, 1, -1, device=device), ints(3, 4, 1, 0, device=device)
    flashinfer.append_paged_kv_cache(
        *new.unbind(1), *where, cache.unbind(1) if pair else cache, *paging(device), layout
    )
    expected = torch.zeros(5, 2, 4, 3, 64, device=device)
    expected[4, :, 3], expected[1, :, 0], expected[3, :, 1] = new[:3].float()
    assert torch.equal(cache.float(), expected if layout == "NHD" else expected.transpose(2, 3))


@pytest.mark.parametrize(
    ("request_index", "position", "pages", "named"),
    [
        (2, 0, 5, "batch_indices"),
        (-2, 0, 5, "batch_indices"),
        (0, 8, 5, "positions"),
        (1, -1, 5, "positions"),
        (0, 0, 4, "kv_indices"),
    ],
)
def test_an_append_outside_a_requests_pages_writes_nothing(native, request_index, position, pages, named):
    device = native.device
    k, cache = halves(1, 3, 64, device=device), torch.zeros(pages, 2, 4, 3, 64, dtype=torch.float16, device=device)
    arguments = (k, k, ints(request_index, device=device), ints(position, device=device), cache, *paging(device))
    if device == "cpu":
        with pytest.raises(IndexError, match=f"^append_paged_kv_cache: {named} must"):
            flashinfer.append_paged_kv_cache(*arguments)
    else:
        flashinfer.append_paged_kv_cache(*arguments)
    assert not cache.any()
