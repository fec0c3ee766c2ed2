"""tw.sample, and the step between two tokens, against transformers' processors."""

import functools
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from places import INTERPRETER, NATIVE, TRITON

import tilewright as tw
from tilewright._ops.sample import Replies, Sampling, bind_next_tokens, reference

generation = pytest.importorskip("transformers.generation")


class Step:
    """A row for each sequence, with the op bound."""

    def __init__(self, logits, sampling, *, prompts=None, ends=(), minimum=0, limit=99, slots=None, seed=(1, 2)):
        batch, device = len(logits), logits.device
        slots = torch.arange(batch) if slots is None else torch.tensor(slots)
        sequences = max(batch, int(slots.max()) + 1)

        def full(size, value, dtype=torch.int32):
            return torch.full(size, value, dtype=dtype, device=device)

        self.rows = SimpleNamespace(
            tokens=full((batch,), 0, torch.int64),
            positions=full((batch,), 10),
            lengths=full((batch,), 4),
            slots=slots.to(device, torch.int32),
        )
        seen = None if prompts is None else full(logits.shape, False, torch.bool).scatter_(1, prompts.to(device), True)
        counts = (full((sequences,), value) for value in (0, minimum, limit))
        constants = (torch.tensor(values, dtype=torch.int64, device=device) for values in (ends, seed))
        self.replies = Replies(full((sequences, 8), -7, torch.int64), *counts, *constants, seen)
        self.scores = full(logits.shape, math.nan, torch.float32)
        self.arguments = logits, self.rows, self.replies, sampling, self.scores
        self.run = bind_next_tokens(*self.arguments)


def stock_scores(logits, ids, sampling, *first):
    penalty, temperature, top_k, top_p, min_p = sampling
    processors = [generation.RepetitionPenaltyLogitsProcessor(penalty), *first]
    if temperature:
        processors += [generation.TemperatureLogitsWarper(temperature)]
        processors += [generation.TopKLogitsWarper(top_k)] if top_k else []
        processors += [generation.TopPLogitsWarper(top_p)] if top_p < 1 else []
        processors += [generation.MinPLogitsWarper(min_p)]
    return generation.LogitsProcessorList(processors)(ids, logits.float().cpu())


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(1.0, 0.7, 50),
        Sampling(1.0, 1.0, 0, 0.6),
        Sampling(1.0, 1.3, 0, 1.0, 0.05),
        Sampling(1.3, 0.8, 150, 0.85, 0.001),
        Sampling(1.0, 1.0, 5, 0.0),
        Sampling(2.0, 0.0, 3, 0.1),
    ],
    ids=str,
)
def test_scores_are_transformers(place, sampling, monkeypatch):
    logits = torch.randn(2, 4500).mul(2).bfloat16()
    logits[1] = logits[1].round()  # each filter then ends among ties
    prompts = logits.topk(20).indices[:, ::2]
    step = Step(logits.to(place.device), sampling, prompts=prompts)
    step.run()
    torch.testing.assert_close(step.scores.cpu().sort().values, stock_scores(logits, prompts, sampling).sort().values)
    # Which of equal tokens its top-p keeps is up to torch.sort, which on some CPUs is not stable.
    monkeypatch.setattr(torch, "sort", functools.partial(torch.sort, stable=True))
    expected = stock_scores(logits, prompts, sampling)
    torch.testing.assert_close(step.scores.cpu(), expected)
    assert expected.gather(1, step.rows.tokens.cpu()[:, None]).isfinite().all()


@pytest.mark.parametrize(("vocabulary", "top_p", "kept"), [(10, 0.8, 8), (10, 0.3, 3), (128, 0.5, 64), (7, 0.5, 4)])
def test_top_p_keeps_the_last_of_equal_tokens_and_top_k_keeps_all(place, vocabulary, top_p, kept):
    step = Step(torch.full((1, vocabulary), 3.0, device=place.device), Sampling(top_k=2, top_p=top_p))
    step.run()
    assert step.scores[0].isfinite().tolist() == [False] * (vocabulary - kept) + [True] * kept


_SHAPES = {
    "normal": lambda x: x,
    "narrow": lambda x: x * 1e-4 + 3,
    "wide": lambda x: x * 1e4,
    "ties": torch.round,
    "masked": lambda x: x.masked_fill(x < 1.5, -math.inf),
    "masked by a number": lambda x: x.masked_fill(x < 1.5, torch.finfo().min),
    "sorted": lambda x: x.sort().values,
}
_ROWS = {
    "shape": st.sampled_from(list(_SHAPES)),
    "temperature": st.sampled_from([1e-6, 0.5, 1.0, 40.0]),
    "top_k": st.sampled_from([0, 0, 1, 3, 64, 65, 400, 3000]),
    "top_p": st.sampled_from([1.0, 0.0, 0.31, 0.77, 0.993]),
    "min_p": st.sampled_from([0.0, 0.0, 0.07]),
    "seed": st.integers(0, 99),
}


def check_against_a_sort(where, vocabulary, shape, seed, **options):
    logits = _SHAPES[shape](torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(seed)))
    with where.entered():
        ours, unscored, sorted_ = (Step(logits.to(where.device), Sampling(**options), seed=(seed, 0)) for _ in range(3))
        ours.run()
        bind_next_tokens(*unscored.arguments[:-1])()
    reference.next_tokens(*sorted_.arguments)
    torch.testing.assert_close(ours.scores, sorted_.scores)
    assert ours.rows.tokens == unscored.rows.tokens == sorted_.rows.tokens


@pytest.mark.parametrize("where", NATIVE, ids=str)
@settings(max_examples=150)
@given(vocabulary=st.sampled_from([1, 2, 17, 257, 4097, 9001, 20011]), **_ROWS)
def test_any_row_is_cut_as_by_a_sort(where, vocabulary, **row):
    check_against_a_sort(where, vocabulary, **row)


@pytest.mark.skipif(INTERPRETER not in TRITON, reason="needs the interpreter")
@settings(max_examples=12)
@given(**_ROWS)
def test_any_row_is_cut_as_by_a_sort_in_the_interpreter(**row):
    check_against_a_sort(INTERPRETER, 1600, **row)


@pytest.mark.parametrize("where", TRITON, ids=str)
def test_parts_of_several_tiles(where, monkeypatch):
    from tilewright._ops.sample import gpu_draws, gpu_rows

    monkeypatch.setattr(gpu_draws, "source_of", lambda *arguments: gpu_rows.source_of(*arguments, most_parts=2))
    for top_k in (5, 30):
        check_against_a_sort(where, 9001, "normal", 0, top_k=top_k, top_p=0.9)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.6, "top_k": 30, "top_p": 0.9}, {"min_p": 0.1}], ids=str)
def test_draws_follow_the_distribution(native, options):
    logits, draws = torch.randn(1, 100), 40000
    seen = tw.explain(tw.sample, logits.to(native.device).expand(draws, -1), **options)
    assert seen.backend == native.backend
    expected = stock_scores(logits, torch.zeros(1, 1).long(), Sampling(**options)).softmax(1)[0] * draws
    found, kept = seen.result.cpu().bincount(minlength=100), expected > 0
    assert not found[~kept].any()
    freedom = int(kept.sum()) - 1
    assert ((found - expected).square() / expected)[kept].sum() < freedom + 4 * math.sqrt(2 * freedom)


def test_a_long_tail_gets_its_share(native):
    """Noise of too few bits would starve tokens whose odds are each one in millions."""
    logits = torch.zeros(1, 50000, device=native.device)
    logits[0, 0] = math.log(49999 * 9)
    assert 240 < (tw.sample(logits.expand(3000, -1)) != 0).sum() < 360


def test_neighbouring_sequences_and_steps_are_independent(native):
    step = Step(torch.zeros(4000, 4, device=native.device), Sampling())
    for _ in range(8):
        step.run()
    tokens = step.replies.tokens.cpu()
    for pairs in (tokens[:, 1::2] * 4 + tokens[:, ::2], tokens[1::2] * 4 + tokens[::2]):
        assert ((pairs.flatten().bincount() - 1000).square() / 1000).sum() < 15 + 4 * math.sqrt(30)


def test_large_logits_do_not_round_the_noise_away(place):
    logits = torch.full((12, 64), 1e9, device=place.device)
    assert len(tw.sample(logits, temperature=1e-3).unique()) > 6


@pytest.mark.parametrize(("top", "temperature"), [(10.0, 1e-20), (-3e38, 1.0)])
def test_distant_equal_tokens_are_equally_likely_at_any_scale(place, top, temperature):
    logits = torch.full((12, 4200), top, device=place.device)
    logits[:, 1:-1] = logits[:, 1:-1].nextafter(logits.new_tensor(-math.inf))
    seeded = [torch.Generator(place.device).manual_seed(1) for _ in range(2)]
    tokens = tw.sample(logits, temperature=temperature, generator=seeded[0])
    assert torch.equal(tokens, reference.sample(logits, temperature=temperature, generator=seeded[1]))
    assert set(tokens.tolist()) == {0, 4199}


@pytest.mark.parametrize("temperature", [1e-44, 3e38])
def test_extreme_temperatures_draw_no_masked_token(place, temperature):
    logits = torch.tensor([[-math.inf, 1.0, 2.0, -math.inf]], device=place.device).expand(12, -1)
    tokens = tw.sample(logits, temperature=temperature, top_p=1 - 1e-7)
    assert set(tokens.tolist()) == ({2} if temperature < 1 else {1, 2})


def test_a_call_that_is_replayed_reads_its_own_tensors(native):
    for seed in range(12):
        logits, generator = torch.randn(2, 5000, device=native.device), torch.Generator(native.device)
        tokens = tw.sample(logits, top_k=9, generator=generator.manual_seed(seed))
        assert torch.equal(tokens, reference.sample(logits, top_k=9, generator=generator.manual_seed(seed)))


def test_temperature_zero_is_the_first_largest(place):
    logits = torch.zeros(2, 9000, device=place.device)
    logits[0, [4100, 4101, 8500]] = 1.0
    state = torch.get_rng_state()
    assert tw.sample(logits, temperature=0).tolist() == [4100, 0]
    assert torch.equal(state, torch.get_rng_state())
    assert tw.sample(logits, temperature=torch.zeros(2, device=place.device)).tolist() == [4100, 0]


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 5, "top_p": 0.9, "min_p": 0.1}], ids=str)
def test_a_row_of_nan_leaves_the_others_alone(place, options):
    logits = torch.randn(3, 300, device=place.device)
    expected = tw.sample(logits, generator=torch.Generator(place.device).manual_seed(1), **options)
    logits[1], expected[1] = math.nan, 0
    assert torch.equal(tw.sample(logits, generator=torch.Generator(place.device).manual_seed(1), **options), expected)


def test_seeding_repeats_the_draws(native):
    logits = torch.zeros(8, 1000, device=native.device)
    torch.manual_seed(3)
    first, second = tw.sample(logits), tw.sample(logits)
    torch.manual_seed(3)
    assert torch.equal(tw.sample(logits), first)
    assert not torch.equal(first, second)


@pytest.mark.gpu
def test_a_graph_draws_anew_on_each_replay():
    logits, graph = torch.zeros(1, 1000, device="cuda"), torch.cuda.CUDAGraph()
    tw.sample(logits, top_p=0.9)
    with torch.cuda.graph(graph):
        token = tw.sample(logits, top_p=0.9)

    def replays():
        torch.manual_seed(5)
        return [graph.replay() or token.item() for _ in range(20)]

    assert len(set(first := replays())) > 15
    assert replays() == first


@pytest.mark.gpu
def test_a_graph_of_steps_gives_the_same_replies():
    logits, graph = torch.randn(3, 128256, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
    eager, replayed = (Step(logits, Sampling(1.2, 0.9, 50, 0.9), prompts=torch.ones(3, 1).long()) for _ in range(2))
    for _ in range(8):
        eager.run()
    with torch.cuda.graph(graph):
        replayed.run()
        replayed.run()
    for _ in range(4):
        graph.replay()
    assert torch.equal(eager.replies.tokens, replayed.replies.tokens)


def test_a_reply_grows_as_in_transformers_loop(place):
    logits = torch.tensor([[0.5, 9.0, 8.0, 7.0, 6.5, -1.0], [3.0, -5.0, -5.0, 2.9, 2.8, 2.7]])
    ids, sampling, ends = torch.tensor([[3], [0]]), Sampling(1.5, 0.0), [2, 1, -1]
    step = Step(logits.to(place.device), sampling, prompts=ids, ends=ends, minimum=2, limit=4)
    for count in range(5):
        live = step.rows.lengths.cpu() >= 0
        step.run()
        scores = stock_scores(logits, ids, sampling, generation.MinNewTokensLengthLogitsProcessor(1, 2, ends[:2]))
        torch.testing.assert_close(step.scores.cpu()[live], scores[live])
        ids = torch.cat([ids, scores.argmax(1, keepdim=True)], 1)
        assert step.rows.lengths.tolist() == [5 + count if count < 2 else -1, 5 + count if count < 3 else -1]
    assert step.replies.counts.tolist() == [3, 4]
    assert step.rows.positions.tolist() == [13, 14]
    assert step.replies.tokens.tolist() == [ids[0, 1:4].tolist() + [-7] * 5, ids[1, 1:5].tolist() + [-7] * 4]


def test_a_draw_follows_its_sequence_to_any_row(place):
    logits = torch.randn(3, 500, device=place.device)
    whole, some = Step(logits, Sampling()), Step(logits[[2, 0]], Sampling(), slots=[2, 0])
    for _ in range(3):
        whole.run()
        some.run()
    assert torch.equal(whole.replies.tokens[[0, 2]], some.replies.tokens[[0, 2]])
    assert len(whole.replies.tokens[0].unique()) == 4


def test_a_slot_outside_the_replies_touches_nothing(place):
    step = Step(torch.randn(2, 50, device=place.device), Sampling(top_k=3))
    step.rows.slots[1] = 2
    if place.backend == "cpu":
        with pytest.raises(IndexError, match="slots must be between 0 and 1; got 2"):
            step.run()
    else:
        step.run()
    assert step.replies.counts.tolist() == [place.backend != "cpu", 0]
    assert step.rows.positions[1] == 10


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": torch.ones(5)}, ValueError, r"logits must have shape \(B, V\)"),
        ({"logits": torch.ones(2, 0)}, ValueError, "V at least 1"),
        ({"logits": torch.ones(2, 5).long()}, TypeError, "logits must be a float32"),
        ({"temperature": -1}, ValueError, "temperature must be between"),
        ({"temperature": math.nan}, ValueError, "temperature must be between"),
        ({"temperature": torch.tensor([1.0, -1.0])}, ValueError, "temperature must be between.*got -1"),
        ({"temperature": torch.ones(3)}, ValueError, r"temperature must have shape \(2,\)"),
        ({"top_k": 2.0}, TypeError, "top_k must be an integer"),
        ({"top_k": -1}, ValueError, "top_k must be"),
        ({"top_k": torch.ones(2)}, TypeError, "top_k must be an integer tensor"),
        ({"top_p": 1.5}, ValueError, "top_p must be between 0.0 and 1.0"),
        ({"top_p": torch.tensor([0.5, math.nan])}, ValueError, "top_p must be between"),
        ({"min_p": "0.1"}, TypeError, "min_p must be a number"),
        ({"min_p": torch.ones(2, device="meta")}, ValueError, "min_p must be on cpu"),
        ({"generator": 3}, TypeError, "generator must be a torch.Generator"),
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_bad_input_is_refused_by_name(backend, arguments, error, message):
    with tw.use_backend(backend), pytest.raises(error, match=f"^sample: .*{message}"):
        tw.sample(**{"logits": torch.ones(2, 5)} | arguments)


def test_a_step_checks_its_records():
    logits, rows, replies, sampling, scores = Step(torch.ones(2, 5), Sampling()).arguments
    with pytest.raises(TypeError, match=r"replies\.seen must be a torch\.bool tensor"):
        bind_next_tokens(logits, rows, replies, Sampling(1.1))
    with pytest.raises(ValueError, match=r"replies\.limits must have shape \(2,\)"):
        bind_next_tokens(logits, rows, replies._replace(limits=replies.limits[:1]), sampling)
    with pytest.raises(ValueError, match="scores must be contiguous"):
        bind_next_tokens(logits, rows, replies, sampling, scores.T.contiguous().T)
