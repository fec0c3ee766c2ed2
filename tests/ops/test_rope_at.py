import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from places import EVERYWHERE

import tilewright as tw
from tilewright._testing.comparison import same_bits
from tilewright._testing.suite import call


def unit_pairs(tokens, size, device, dtype=torch.float32):
    """Heads whose every pair is (1, 0), which a rotation turns into (cos, sin)."""
    x = torch.zeros(tokens, 1, size, device=device, dtype=dtype)
    x[..., : size // 2] = 1
    return x


def test_angles_are_accurate_at_large_positions(place):
    positions = [0, 1, -7, 65537, 1_000_000, 2**31 + 5]
    x = unit_pairs(len(positions), 64, place.device)
    turned, _ = tw.rope_at(x, x, torch.tensor(positions, device=place.device), theta=5e5, scale=1.3)
    angles = [[position * 5e5 ** (-i / 32) / 1.3 for i in range(32)] for position in positions]
    expected = torch.tensor([[*map(math.cos, row), *map(math.sin, row)] for row in angles])
    torch.testing.assert_close(turned[:-1, 0].cpu(), expected[:-1], rtol=0, atol=3e-7)
    torch.testing.assert_close(turned[-1, 0].cpu(), expected[-1], rtol=0, atol=2e-5)
    assert torch.equal(turned[0], x[0])


def test_autocast_leaves_positions_alone(place):
    positions = torch.tensor([256, 257, 65536, 65537, 65538, 65539], device=place.device)
    x = unit_pairs(6, 64, place.device, torch.bfloat16)
    with torch.autocast(place.device, torch.bfloat16):
        turned, _ = tw.rope_at(x, x, positions)
    assert turned.dtype == torch.bfloat16
    torch.testing.assert_close(turned[:, 0, 0].double(), positions.double().cos(), rtol=0, atol=4e-3)


def test_llama3_frequencies_are_transformers(place):
    transformers = pytest.importorskip("transformers")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    factors = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    parameters = {"rope_type": "llama3", "rope_theta": 5e5, **factors}
    config = transformers.LlamaConfig(head_dim=64, max_position_embeddings=131072, rope_parameters=parameters)
    expected, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    x, one = unit_pairs(1, 64, place.device), torch.ones(1, dtype=torch.int32, device=place.device)
    cos, sin = tw.rope_at(x, x, one, theta=5e5, scale=8, llama3=(1, 4, 8192))[0].cpu().flatten().chunk(2)
    torch.testing.assert_close(torch.atan2(sin, cos), expected, rtol=1e-5, atol=2e-9)


@pytest.mark.parametrize("options", [{}, {"rotary_dim": 20, "interleaved": True}, {"rotary_dim": 42}], ids=str)
def test_inplace_writes_the_same_bits_and_nothing_else(place, options):
    qkv = torch.randn(5, 8, 64, device=place.device)
    before, positions = qkv.clone(), torch.arange(5, dtype=torch.int32, device=place.device) * 100
    q, k = qkv[:, :4], qkv[:, 4:6]
    expected = torch.cat([*tw.rope_at(q, k, positions, **options), before[:, 6:]], 1)
    results = tw.rope_at(q, k, positions, inplace=True, **options)
    assert results[0] is q and results[1] is k
    assert same_bits(qkv, expected)
    assert not torch.equal(qkv, before)


def test_inplace_on_one_tensor_a_transposed_one_and_under_compile(native):
    x, positions = torch.randn(5, 2, 64, device=native.device), torch.arange(5, device=native.device)
    expected = tw.rope_at(x, x, positions)[0]
    both = x.clone()
    assert same_bits(tw.rope_at(both, both, positions, inplace=True)[0], expected)
    transposed, plain = x.mT.contiguous().mT, x.clone()
    tw.rope_at(transposed, plain, positions, inplace=True)
    assert same_bits(transposed, expected)
    q, k = x.clone(), x.clone()
    torch.compile(tw.rope_at, fullgraph=True, backend="aot_eager")(q, k, positions, inplace=True)
    assert same_bits(q, expected) and same_bits(k, expected)


def test_inplace_is_differentiable(native):
    x, positions = (
        torch.randn(5, 2, 64, device=native.device, requires_grad=True),
        torch.arange(5, device=native.device),
    )
    grads = [
        torch.autograd.grad(sum(tw.rope_at(x * 2, x * 3, positions, inplace=inplace)).sum(), x)
        for inplace in (False, True)
    ]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("where", EVERYWHERE, ids=str)
@settings(max_examples=8)
@given(st.integers(0, 4), st.integers(0, 19), st.integers(1, 70), st.integers(0, 9), st.booleans(), st.floats(1.0, 1e7))
def test_any_shape(where, tokens, heads, pairs, rest, interleaved, theta):
    def arguments(make):
        q, k = make.randn(tokens, heads, 2 * pairs + rest), make.randn(tokens, 1, 2 * pairs + rest)
        positions = make.randint(30000, tokens, dtype=torch.int16)
        return call(q, k, positions, theta=theta, rotary_dim=2 * pairs, interleaved=interleaved)

    where.check("rope_at", arguments)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.ones(3, 8)}, ValueError, "q must have shape"),
        ({"k": torch.ones(4, 1, 8)}, ValueError, r"k must have shape \(3, heads, 8\)"),
        ({"positions": torch.ones(3)}, TypeError, "positions must be an integer tensor"),
        ({"positions": torch.arange(2)}, ValueError, r"positions must have shape \(3,\)"),
        ({"rotary_dim": 5}, ValueError, "rotary_dim.* must be even"),
        ({"rotary_dim": 10}, ValueError, "rotary_dim.* at most 8"),
        ({"theta": 0}, ValueError, "theta must be positive"),
        ({"scale": math.inf}, ValueError, "scale must be positive"),
        ({"llama3": (1, 4)}, TypeError, "llama3 must be"),
        ({"llama3": (4, 1, 8192)}, ValueError, "llama3's high_freq_factor must exceed"),
        ({"k": torch.ones(1, 1, 8).expand(3, 1, 8), "inplace": True}, ValueError, "k must not be expanded"),
        ({"k": torch.ones(3, 1, 8, requires_grad=True), "inplace": True}, ValueError, "k must not be a leaf"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {"q": torch.ones(3, 2, 8), "k": torch.ones(3, 1, 8), "positions": torch.arange(3)} | changes
    with pytest.raises(error, match=f"^rope_at: {message}"):
        tw.rope_at(**arguments)
    assert (arguments["q"] == 1).all()


@pytest.mark.parametrize("views", [lambda x: (x, x[:]), lambda x: (x[:, :3], x[:, 1:]), lambda x: (x[1:], x[:-1])])
def test_overlapping_operands_in_place_give_the_references_result(place, views):
    ours = torch.randn(6, 4, 16, device=place.device)
    expected, positions = ours.double(), torch.arange(1, len(views(ours)[0]) + 1, device=place.device)
    tw.rope_at(*views(ours), positions, inplace=True)
    with tw.use_backend("reference"):
        tw.rope_at(*views(expected), positions, inplace=True)
    torch.testing.assert_close(ours, expected.float())
