"""FlashInfer's sampling functions, against sorts and softmaxes in float64."""

import math

import pytest
import torch

import tilewright as tw
import tilewright.compat.flashinfer as flashinfer


@pytest.fixture
def logits(native):
    return torch.randn(3, 200).mul(2).mul(4).round().div(4).to(native.device)  # with ties


def in_top_k(probs, k):
    return (probs[:, None] > probs[:, :, None]).sum(2) < torch.as_tensor(k, device=probs.device).reshape(-1, 1)


def in_top_p(probs, p):
    ahead = ((probs[:, None] > probs[:, :, None]) * probs[:, None].double()).sum(2)
    return ahead < p * probs.double().sum(1, keepdim=True)


def normalised(weights):
    return weights / weights.sum(-1, keepdim=True)


def assert_drawn_from(tokens, probs):
    expected = probs.double().cpu() * len(tokens)
    found = tokens.cpu().bincount(minlength=len(expected))
    assert not found[expected == 0].any()
    common = expected > 5
    assert ((found - expected).square() / expected)[common].sum() < common.sum() + 4.5 * math.sqrt(2 * common.sum())


SAMPLERS = {
    "sampling_from_logits": ((), {}, lambda p: p > 0),
    "sampling_from_probs": ((), {}, lambda p: p > 0),
    "top_p_sampling_from_probs": ((0.7,), {}, lambda p: in_top_p(p, 0.7)),
    "top_k_sampling_from_probs": ((12,), {}, lambda p: in_top_k(p, 12)),
    "min_p_sampling_from_probs": ((0.1,), {}, lambda p: p >= 0.1 * p.amax(1, keepdim=True)),
    "top_k_top_p_sampling_from_probs": ((12, 0.7), {}, lambda p: in_top_p(p * in_top_k(p, 12), 0.7)),
    "top_k_top_p_sampling_from_logits": (
        (12, 0.7),
        {"filter_apply_order": "joint"},
        lambda p: in_top_k(p, 12) & in_top_p(p, 0.7),
    ),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_draws_from_what_it_keeps(native, logits, name):
    args, kwargs, kept = SAMPLERS[name]
    function, probs = getattr(flashinfer.sampling, name), logits.softmax(1)
    rows = logits if name.endswith("logits") else probs
    seen = tw.explain(function, rows, *args, torch.ones(20000, dtype=torch.int64, device=native.device), **kwargs)
    assert (seen.backend, seen.result.dtype) == (native.backend, torch.int64)
    assert_drawn_from(seen.result, normalised(probs * kept(probs))[1])
    tokens = function(rows, *args, **kwargs)
    assert (tokens.dtype, tokens.shape) == (torch.int32, (3,))


def test_filters_for_each_row_follow_the_indices(logits):
    top_k, indices = torch.tensor([[-1, 1, 0], [1, 0, 1]], dtype=torch.int32, device=logits.device)
    logits[1, 7] = logits.max() + 0.5
    tokens = flashinfer.top_k_sampling_from_probs(logits.softmax(1), top_k, indices.repeat(50)).view(50, 3)
    assert (tokens[:, ::2] == 7).all()
    assert len(tokens[:, 1].unique()) > 5


def test_renormalising_and_masking(place):
    logits = torch.randn(3, 200).mul(4).round().div(2).to(place.device)
    probs, top_k = logits.softmax(1), torch.tensor([1, 17, 500], device=place.device)
    torch.testing.assert_close(flashinfer.top_p_renorm_probs(probs, 0.8), normalised(probs * in_top_p(probs, 0.8)))
    torch.testing.assert_close(flashinfer.top_k_renorm_probs(probs, top_k), normalised(probs * in_top_k(probs, top_k)))
    masked = logits.half().masked_fill(~in_top_k(logits, 17), -math.inf)
    assert torch.equal(flashinfer.top_k_mask_logits(logits.half(), 17), masked)


def test_softmaxes(logits):
    logits = torch.stack([logits, -logits]).bfloat16()
    logits[0, 0, :50] = -math.inf
    temperature = torch.rand(2, 3, device=logits.device) + 0.5
    scaled = logits.double() / temperature[..., None]
    torch.testing.assert_close(flashinfer.softmax(logits[0]), logits[0].float().softmax(-1), atol=0, rtol=1e-5)
    out = torch.empty_like(logits)
    assert flashinfer.softmax(logits, temperature, batch_invariant=True, out=out) is out
    torch.testing.assert_close(out, scaled.softmax(-1).bfloat16())
    whole = flashinfer.log_softmax(logits, temperature)
    torch.testing.assert_close(whole, scaled.log_softmax(-1).float())
    ids = torch.randint(200, (2, 3, 4), device=logits.device)
    chosen, lse = flashinfer.log_probs(logits, ids, temperature, return_lse=True)
    torch.testing.assert_close(chosen, whole.gather(2, ids))
    torch.testing.assert_close(lse, scaled.logsumexp(-1).float())
    assert flashinfer.log_probs(logits, ids[..., 0] + 200).isnan().all()


def test_seeds_and_offsets(native):
    probs = torch.ones(64, 1000, device=native.device)

    def draw(seed, offset, **options):
        return flashinfer.sampling_from_probs(probs, seed=seed, offset=offset, **options)

    def tensor(*values):
        return torch.tensor(values, device=native.device)

    assert torch.equal(draw(5, 8), draw(tensor(5), tensor(8)))
    for other in (draw(5, 12), draw(6, 8), draw(5 + 2**63, 8), draw(5, 8 + 2**32)):
        assert (other == draw(5, 8)).sum() < 3
    assert len(draw(tensor(5).repeat(64), tensor(8)).unique()) > 50
    keyed = draw(tensor(*range(32), *range(32)), tensor(0), batch_invariant=True)
    assert torch.equal(keyed[:32], keyed[32:])
    assert keyed[9] == flashinfer.sampling_from_probs(probs[:1], seed=9, offset=0, batch_invariant=True)
    first, second = (flashinfer.sampling.get_seed_and_offset(5, device=probs.device) for _ in range(2))
    assert first[0] == second[0] == 0
    assert first[1] != second[1]


def test_a_row_that_is_no_distribution_is_not_valid(place):
    probs = torch.tensor([[0.0, 1.0], [0.0, 0.0], [math.nan, 0.5]], device=place.device)
    tokens, valid = flashinfer.top_p_sampling_from_probs(probs, 0.5, return_valid=True)
    assert (tokens.tolist(), valid.tolist()) == ([1, 0, 0], [True, False, False])
    seed = torch.arange(3, device=place.device)
    assert flashinfer.sampling_from_probs(probs, seed=seed, offset=seed, batch_invariant=True).tolist() == [1, -1, -1]
    with pytest.raises(ValueError, match="probs contains NaN"):
        flashinfer.sampling_from_probs(probs, check_nan=True)


def test_an_index_outside_the_rows_reads_nothing(place):
    probs, indices = torch.ones(2, 5, device=place.device), torch.tensor([1, 2, -1], device=place.device)
    if place.backend == "cpu":
        with pytest.raises(IndexError, match="indices must be between 0 and 1; got 2"):
            flashinfer.sampling_from_probs(probs, indices)
    else:
        assert flashinfer.sampling_from_probs(probs, indices, return_valid=True)[1].tolist() == [True, False, False]


def test_a_draw_comes_with_its_log_probabilities(logits):
    indices, temperature = torch.tensor([2, 0, 2, 1], device=logits.device), torch.rand(4, device=logits.device) + 0.5
    tokens, whole, kept = flashinfer.top_k_top_p_sampling_from_logits(
        logits, 9, 1.0, indices, temperature=temperature, return_logprob=True, return_kept_logprob=True
    )
    probs = (logits[indices] / temperature[:, None]).softmax(1)
    torch.testing.assert_close(whole, probs.gather(1, tokens[:, None])[:, 0].log())
    torch.testing.assert_close(kept, normalised(probs * in_top_k(probs, 9)).gather(1, tokens[:, None])[:, 0].log())


def test_speculation_draws_from_the_target(native):
    rows = 20000
    target, draft = torch.randn(3, 12).softmax(1), torch.randn(2, 12).softmax(1)
    ids = draft.multinomial(rows, True).T
    before = torch.full((rows,), 10, dtype=torch.int32, device=native.device)
    models = (probs.to(native.device).expand(rows, -1, -1) for probs in (draft, target))
    results = flashinfer.chain_speculative_sampling(next(models), ids.to(native.device), next(models), before)
    assert results[1] is before
    chain, accepted, emitted = (result.cpu() for result in results)
    assert torch.equal(chain >= 0, torch.arange(3) <= emitted[:, None])
    assert torch.equal(chain[emitted == 2, :2].long(), ids[emitted == 2])
    for place in range(3):
        assert_drawn_from(chain[emitted >= place, place], target[place])
    assert abs(accepted.double().mean() - 10 - torch.minimum(target[:2], draft).sum()) < 0.02


@pytest.mark.parametrize(
    ("token", "draft"), [(-1, [0, 0, 0.5, 0.5]), (4, [0, 0, 1.0, 0]), (1, [0, 0.01, 0.5, 0.5])], ids=str
)
def test_padding_and_a_draft_with_no_excess_draw_from_the_target(place, token, draft):
    target, draft = torch.tensor([[0, 0, 0.5, 0.5], draft], device=place.device)
    ids = torch.full((12, 1), token, device=place.device)
    chain = flashinfer.chain_speculative_sampling(
        draft.expand(12, 1, 4), ids, target.expand(12, 2, 4), seed=1, offset=0
    )
    assert set(map(tuple, chain[0].tolist())) == {(2, -1), (3, -1)}


def test_temperature_zero_has_no_log_probabilities():
    logits = torch.tensor([[1.0, 3.0, 2.0]])
    assert flashinfer.sampling_from_logits(logits, temperature=0).tolist() == [1]
    with pytest.raises(ValueError, match=r"^sampling_from_logits: temperature must be positive"):
        flashinfer.sampling_from_logits(logits, temperature=0, return_logprob=True)
    with pytest.raises(ValueError, match=r"^log_probs: temperature must be positive"):
        flashinfer.log_probs(logits, torch.tensor([1]), 0.0)
    with pytest.raises(ValueError, match=r"^softmax: temperature must be positive"):
        flashinfer.softmax(logits, 0.0)


def test_softcap_sampling(native):
    logits = torch.randn(1, 50, device=native.device).mul(3).bfloat16().expand(8000, -1)
    temperature = torch.tensor([0.0, 0.8], device=native.device)
    largest, tokens, entropy, probs = flashinfer.softcap_sampling_from_logits(logits, temperature, 3, 4.0)
    expected = ((logits[0].double() / 4).tanh() * 4 / 0.8).softmax(0)
    assert (largest == expected.argmax()).all()
    assert torch.equal(tokens[:4000], largest[:4000])
    assert_drawn_from(tokens[4000:], expected)
    torch.testing.assert_close(probs[-1], expected.bfloat16())
    assert probs[0, largest[0]] == 1
    assert entropy[[0, -1]].tolist() == pytest.approx([0, torch.special.entr(expected).sum().item()], abs=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"filter_apply_order": "top_p_first"}, ValueError, "filter_apply_order must be one of"),
        ({"seed": 1, "offset": torch.ones(1).long()}, ValueError, "both be tensors"),
        ({"seed": torch.ones(2).long(), "offset": torch.ones(1).long()}, ValueError, r"seed must have shape \(1,\) or"),
        ({"top_p": torch.ones(2)}, ValueError, r"top_p must have shape \(3,\)"),
        ({"batch_invariant": True}, ValueError, "a seed or an offset for each of 3 draws"),
        ({"out": torch.ones(3).long()}, TypeError, "out must have dtype torch.int32"),
    ],
)
def test_bad_input_is_refused_by_name(options, error, message):
    with pytest.raises(error, match=f"^top_k_top_p_sampling_from_probs: .*{message}"):
        flashinfer.top_k_top_p_sampling_from_probs(torch.ones(3, 5), **{"top_k": 2, "top_p": 0.5} | options)
