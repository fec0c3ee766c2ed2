"""FlashInfer's signatures, and its norms, activations, RoPE and page functions against float64."""

import inspect
import json
import math
import operator
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import tilewright as tw
from tilewright.compat import flashinfer

RELEASED, SIGNATURES = (
    json.loads((Path(__file__).parents[1] / f"fixtures/flashinfer_{version}_signatures.json").read_text())
    for version in ("0.6.3", "0.7.8")
)
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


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


def test_calls_written_for_the_released_signatures_still_bind():
    for name, signature in RELEASED.items():
        old = inspect.signature(eval(f"lambda {signature[1:-1]}: None")).parameters
        new = inspect.signature(operator.attrgetter(name)(flashinfer)).parameters
        positional = [p.name for p in old.values() if p.kind is not p.KEYWORD_ONLY]
        assert list(new)[: len(positional)] == positional, name
        changed = {p.name for p in old.values() if (new[p.name].kind, new[p.name].default) != (p.kind, p.default)}
        assert changed <= {"q_len_per_req"}, name  # whose default is now the plan's, and that is 1 by default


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


def test_the_fused_add_allocates_and_copies_nothing(native):
    class Calls(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.add(func.__name__)
            return func(*args, **(kwargs or {}))

    x, residual, weight = halves(3, 128, device=native.device).unbind()
    names, version = set(), x._version
    with Calls():
        flashinfer.fused_add_rmsnorm(x, residual, weight)
    assert names and not [name for name in names if "empty" in name or name in ("copy_", "clone")]
    assert x._version > version


@pytest.mark.parametrize("layout", ["one tensor twice", "overlapping", "transposed", "heads"])
def test_the_fused_add_in_any_layout(place, layout):
    def operands(memory):
        return {
            "one tensor twice": (memory[0], memory[0]),
            "overlapping": (memory[0, :, :15], memory[0, :, 1:]),
            "transposed": (memory[0].mT, memory[1]),
            "heads": (memory[0].transpose(0, 1), memory[1].transpose(0, 1)),
        }[layout]

    memory, weight = halves(2, 3, 16, 16, device=place.device), halves(16, device=place.device)
    x, residual = operands(expected := memory.double())
    residual.copy_(total := x + residual)
    x.copy_(F.rms_norm(total, (16,), weight.double(), 1e-6))
    flashinfer.fused_add_rmsnorm(*operands(memory), weight)
    assert_close(memory, expected)


def assert_nearest(result, exact):
    """Within half a step of `exact`, once that is saturated."""
    format = torch.finfo(result.dtype)
    assert format.bits == 8
    tolerances = {"rtol": format.eps * 0.501, "atol": format.smallest_normal * format.eps * 0.501}
    torch.testing.assert_close(result.double(), exact.clamp(-format.max, format.max), **tolerances)


@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("name", ["rmsnorm", "fused_add_rmsnorm", "layernorm"])
def test_quantizing_norms(native, name, dtype):
    (x, residual), (weight, bias) = halves(2, 5, 136, device=native.device), halves(2, 136, device=native.device)
    before, total = x.clone(), x.double() + residual.double()
    operands, exact = {
        "rmsnorm": ((x, weight), F.rms_norm(x.double(), (136,), weight.double(), 1e-6)),
        "fused_add_rmsnorm": ((x, residual, weight), F.rms_norm(total, (136,), weight.double(), 1e-6)),
        "layernorm": ((x, weight, bias), F.layer_norm(x.double(), (136,), weight.double(), bias.double(), 1e-6)),
    }[name]
    out, small = torch.empty_like(x, dtype=dtype), 2 / torch.finfo(dtype).max  # some values saturate
    scale = small if dtype is FLOAT8[0] else torch.tensor([small])
    seen = tw.explain(getattr(flashinfer, f"{name}_quant"), out, *operands, scale)
    assert seen.backend == native.backend and torch.equal(x, before)
    assert_nearest(out, exact / small)
    if "add" in name:
        assert_close(residual, total)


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


def test_an_append_of_float8_with_any_strides(native):
    device = native.device
    k, v = torch.randn(2, 1, 9, 3, device=device).to(FLOAT8[0])[:, :, 1:].mT
    cache, where = float8(5, 2, 4, 3, 8).to(device), (ints(1, device=device), ints(2, device=device))
    flashinfer.append_paged_kv_cache(k, v, *where, cache, *paging(device))
    assert torch.equal(cache[3, :, 2].float(), torch.cat((k.float(), v.float())))
    with pytest.raises(ValueError, match=r"^append_paged_kv_cache: a float8 cache must have"):
        flashinfer.append_paged_kv_cache(k[..., :7], v[..., :7], *where, cache[..., :7], *paging(device))


def test_append_of_latents(native):
    device = native.device
    new, cache = halves(3, 48, device=device), torch.zeros(5, 4, 48, dtype=torch.float16, device=device)
    where = ints(0, -1, 1, device=device), ints(4, 0, 1, device=device)
    flashinfer.append_paged_mla_kv_cache(*new.split(32, 1), *where, *cache.split(32, 2), *paging(device))
    assert torch.equal(cache[[1, 3], [0, 1]], new[[0, 2]]) and cache.any(2).sum() == 2


class Heads:
    """Four tokens, whose heads have 32 features that rotate and 16 that do not."""

    def __init__(self, device, latent=False):
        self.q, self.k = halves(4, 3, 48, device=device), halves(*((4, 48) if latent else (4, 2, 48)), device=device)
        self.v = None if latent else halves(4, 2, 48, device=device)
        self.angles, self.pos_ids = torch.randn(9, 16, device=device).double(), ints(8, 0, 3, 3, device=device)
        self.parts = self.q[..., :32], self.k[..., :32], self.q[..., 32:], self.k[..., 32:]
        self.table = torch.cat((self.angles.cos(), self.angles.sin()), 1).float(), self.pos_ids
        self.where = *paging(device)[:2], ints(0, 0, -1, 1, device=device), ints(3, 4, 0, 1, device=device)

    def exact(self, x, interleave=False):
        return rotated(x.view(4, -1, 48), self.angles[self.pos_ids], interleave).view(x.shape)

    def append(self, caches, function=flashinfer.rope_quantize_fp8_append_paged_kv_cache, **options):
        return function(*self.parts, self.v, *self.table, caches, *self.where, **{"page_size": 4} | options)


@pytest.mark.parametrize(("latent", "dtype"), [(False, FLOAT8[0]), (True, FLOAT8[1])])
def test_rope_to_float8(native, latent, dtype):
    heads = Heads(native.device, latent)
    function = flashinfer.mla_rope_quantize_fp8 if latent else flashinfer.rope_quantize_fp8
    k_out = torch.empty_like(heads.k, dtype=dtype)
    given = {"k_rope_out": k_out[..., :32], "k_nope_out": k_out[..., 32:]}
    seen = tw.explain(function, *heads.parts, *heads.table, not latent, None, 300.0, 0.5, **given)
    assert seen.backend == native.backend and seen.result[1] is given["k_rope_out"]
    assert_nearest(torch.cat(seen.result[::2], 2), heads.exact(heads.q, latent) * 300)
    assert_nearest(k_out, heads.exact(heads.k, latent) / 2)
    whole = function(*heads.parts[:2], None, None, *heads.table)
    assert [(x.shape[-1], x.dtype) for x in whole] == [(size, FLOAT8[0]) for size in (32, 32, 0, 0)]


@pytest.mark.parametrize("layout", ["NHD", "HND", "latent", "compiled"])
def test_rope_to_a_float8_cache(native, layout):
    heads, options = Heads(native.device, layout == "latent"), {"quant_scale_q": 2.0, "quant_scale_kv": 8.0}
    new = heads.exact(heads.k) if heads.v is None else torch.stack((heads.exact(heads.k), heads.v), 1)
    expected = torch.ones(5, 4, *new.shape[1:], dtype=torch.float64, device=native.device)
    cache = expected.to(FLOAT8[0])
    expected[[4, 1, 3], [3, 0, 1]] = new[[0, 1, 3]] * 8
    caches = (cache[..., 32:], cache[..., :32]) if layout == "latent" else cache.unbind(2)
    if layout == "HND":
        caches, options["kv_layout"] = [x.transpose(1, 2) for x in caches], "HND"
    if layout == "compiled":
        backend = "inductor" if native.device == "cuda" else "aot_eager"
        function = torch.compile(flashinfer.rope_quantize_fp8_append_paged_kv_cache, fullgraph=True, backend=backend)
        caches, options["function"] = [x.clone() for x in caches], function
    assert_nearest(torch.cat(heads.append(caches, **options), 2), heads.exact(heads.q) * 2)
    assert_nearest(torch.stack(caches, 2) if layout == "compiled" else cache, expected)


@pytest.mark.parametrize(
    ("index", "value", "named"),
    [
        (0, 5, "kv_indices"),
        (0, -1, "kv_indices"),
        (1, -9, "kv_indices"),
        (1, 2, "positions"),
        (2, 2, "batch_indices"),
        (2, -2, "batch_indices"),
        (3, 8, "positions"),
        (3, -1, "positions"),
    ],
)
def test_a_rotated_token_outside_its_pages_is_not_written(place, index, value, named):
    heads, cache = Heads(place.device), torch.zeros(7, 2, 4, 2, 48, device=place.device).to(FLOAT8[0])
    heads.where[2][1:] = -1
    heads.where[index][0] = value
    if place.backend == "cpu":
        with pytest.raises(IndexError, match=f"^rope_into: {named} must"):
            heads.append(cache[1:6])
    else:
        heads.append(cache[1:6])
    assert not cache.float().any()


def float8(*shape):
    return torch.zeros(shape).to(FLOAT8[0])


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda h: flashinfer.rmsnorm_quant(h.q.clone(), h.q, h.q[0, 0], 1.0), TypeError, "out must be a float8"),
        (lambda h: flashinfer.rmsnorm_quant(float8(4, 48), h.q, h.q[0, 0], 1.0), ValueError, "out must have shape"),
        (lambda h: flashinfer.rmsnorm_quant(float8(48), *h.q[0, :2], 0.0), ValueError, "scale must be positive"),
        (lambda h: flashinfer.rmsnorm_quant(float8(48), *h.q[0]), ValueError, "scale must have one element"),
        (lambda h: flashinfer.fused_add_rmsnorm(h.q, None, h.q[0, 0]), TypeError, "residual must be"),
        (
            lambda h: flashinfer.fused_add_rmsnorm(h.q, h.k[:, :1].expand_as(h.q), None),
            ValueError,
            "not be an expanded",
        ),
        (lambda h: flashinfer.rope_quantize_fp8(h.q, h.k, None, None, *h.table), ValueError, "cos_sin_cache must"),
        (lambda h: flashinfer.rope_quantize_fp8(*h.parts, *h.table, True, torch.int8), ValueError, "quantize_dtype"),
        (lambda h: h.append(float8(5, 2, 4, 2, 48), page_size=16), ValueError, "page_size must be the cache's, 4"),
        (lambda h: h.append(float8(5, 2, 4, 2, 64)), ValueError, "cache, as NHD, must have shape"),
        (lambda h: h.append(torch.zeros(5, 2, 4, 2, 48)), TypeError, "paged_kv_cache must have dtype"),
        (lambda h: h.append(float8(5, 2, 4, 2, 48), q_rope_out=float8(4, 3, 48)), ValueError, "q_rope_out must have"),
    ],
)
def test_refusals_name_the_argument(use, error, message):
    with pytest.raises(error, match=message):
        use(Heads("cpu"))
