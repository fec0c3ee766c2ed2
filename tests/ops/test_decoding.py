"""The decoding step on each back end, beyond its cases."""

import copy
import dataclasses
import random
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from places import EVERYWHERE, INTERPRETER, TRITON

import tilewright as tw
from tilewright._fused.decoding import bind_step, gpu_projections, reference
from tilewright._fused.decoding.cases import Model
from tilewright._fused.decoding.records import Rows
from tilewright._fused.projection import Dense, Quantized
from tilewright._kernels.formats import FORMATS
from tilewright._ops.lora.reference import Adapter
from tilewright._runtime.targets import TARGETS, use_target
from tilewright._testing.suite import FLOATS, Inputs

on_cpus = pytest.mark.parametrize("where", [place for place in EVERYWHERE if place.backend == "cpu"], ids=str)
on_triton = pytest.mark.parametrize("where", TRITON, ids=str)


class Batch:
    def __init__(self, model, dtype=torch.float32, device="cpu", *, widen=False, int8=False):
        *rows, decoder, self.caches = model(Inputs(dtype, device, widen=widen))[0]
        self.rows, self.decoder = Rows(*rows), with_int8_activations(decoder) if int8 else decoder
        self.logits = torch.zeros(len(model.lengths), model.vocabulary, dtype=self.decoder.dtype, device=device)

    def bound(self):
        return bind_step(self.decoder, self.rows, self.caches, self.logits)

    def written(self):
        return [self.logits.clone(), *[each.clone() for cache in self.caches for each in cache[:2]]]

    def stepped(self, step=None):
        """The logits of the rows that are not idle, then the caches."""
        (step or self.bound())()
        return [self.logits[self.rows.lengths >= 0], *self.written()[1:]]

    def expected(self):
        logits = reference.decode_step(*self.rows, self.decoder, self.caches)
        return [logits[self.rows.lengths >= 0], *self.written()[1:]]

    def advance(self):
        self.rows.lengths.add_(self.rows.lengths >= 0)
        self.rows.positions.sub_(1).abs_()
        self.rows.tokens.add_(7).remainder_(self.decoder.vocabulary)


def with_int8_activations(record):
    if type(record) is Quantized:
        return record._replace(operand=record.operand._replace(int8_activations=True))
    if not isinstance(record, tuple):
        return record
    fields = [with_int8_activations(each) for each in record]
    if type(record) is tuple:
        return tuple(fields)
    return record._make(fields)._replace(activations="int8") if hasattr(record, "top_k") else record._make(fields)


def error(result, exact):
    return ((result.double() - exact).abs().max() / exact.abs().max()).item()


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def random_weights(draw):
    format = draw.choice(["", draw.choice(["int4", "int8", "nf4"]), draw.choice(list(FORMATS))])
    packing = {"scale_by_row": draw.random() < 0.25}
    if format and FORMATS[format].takes_groups:
        packing |= {"group_size": draw.choice([16, 32, 48, 128]), "permuted": draw.random() < 0.25}
        packing["symmetric"] = FORMATS[format].element.kind in ("float", "table") or draw.random() < 0.5
    return {"format": format, "packing": tuple(packing.items())}


def random_additions(draw):
    ranks, dropout_p = draw.choice([(), (), (5,), (16, 1)]), draw.choice([0.0, 0.0, 0.3])
    return {"ranks": ranks, "dropout_p": dropout_p, "bias": draw.random() < 0.5}


@dataclasses.dataclass(frozen=True)
class UnevenModel(Model):
    """Some projections have a format, or adapters and a bias, of their own."""

    seed: int = 0

    def _linear(self, make, inputs, outputs, *, plain=False):
        draw, changes = random.Random(f"{self.seed} {len(make.tensors)}"), {}
        if self.tied and outputs == self.vocabulary:  # the embedding is a bare base
            changes = {"ranks": ()}
        elif draw.random() < 0.3:
            changes = draw.choice([random_weights, random_additions])(draw)
        return Model._linear(dataclasses.replace(self, **changes), make, inputs, outputs, plain=plain)


def random_model(seed, most_rows):
    """With room for two steps. Not from Hypothesis, whose versions draw different models."""
    draw = random.Random(seed)
    choice, unit = draw.choice, 32 if seed % 3 else 1  # packed kernels take only whole chunks
    capacity, head_dim, kv_heads = (
        choice([2, 7, 129, 300]),
        max(unit, 2) * draw.randint(1, 44 // unit),
        draw.randint(1, 3),
    )
    window = choice([None, capacity, draw.randint(1, capacity)])
    longest = 3 * capacity if window else capacity - 2
    others = [choice([-1, *draw.choices(range(longest + 1), k=4)]) for _ in range(choice([0, 0, 2, 5, 30]))]
    weights, experts = random_weights(draw), choice([0, 0, 5])
    return UnevenModel(
        (*others[: most_rows - 1], draw.randint(0, longest)),
        width=unit * draw.randint(8 // unit + 1, 200 // unit),
        hidden=unit * draw.randint(1, choice([200, 1200]) // unit),
        heads=kv_heads * draw.randint(1, 7),
        kv_heads=kv_heads,
        head_dim=head_dim,
        rotary=2 * draw.randint(0, head_dim // 2),
        capacity=capacity,
        window=window,
        joined=choice([False, True]),
        head_norms=choice([False, True]),
        after=choice([None, "norm", 0.4]),
        activation=draw.randint(0, 2),
        softcap=choice([None, 3.0]),
        tied=bool(weights["format"]) and choice([False, True]),
        experts=experts,
        normalizes=choice([False, True]),
        seed=seed,
        **weights,
        **random_additions(draw),
        interleaved=choice([False, True]),
        score_cap=choice([None, 0.8]),
        sinks=choice([False, True]),
    )


def random_hybrid(seed, most_rows):
    """A delta net and then perhaps gated attention. With a shared expert if `seed` is odd."""
    draw, model = random.Random(f"hybrid {seed}"), random_model(seed, most_rows)
    return dataclasses.replace(
        model,
        layers=1 + (seed % 3 == 0),
        delta_nets=1,
        gated=True,
        heads=model.kv_heads * draw.randint(1, 3),
        key_dim=draw.choice([1, 16, 37, 64]),
        taps=draw.choice([1, 2, 3, 4, 8]),
        hidden=min(model.hidden, 96),
        experts=5 * (seed % 2),
        shared=draw.choice([7, 32, 160]),
        shared_gate=draw.random() < 0.7,
    )


# A GPU compiles kernels for each.
_MODELS = {random_model: {"interpreter": 6, "gpu": 6}, random_hybrid: {"interpreter": 4, "gpu": 4}}
_TOLERANCES = {torch.float32: 3e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}


@pytest.mark.parametrize(
    ("where", "drawn", "seed"),
    [
        (place, drawn, seed)
        for place in EVERYWHERE
        for drawn, counts in _MODELS.items()
        for seed in range(counts.get(place.name, 25))
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_any_model_matches_float64_for_two_steps(where, drawn, seed):
    model = drawn(seed, 2 if where is INTERPRETER else 31)
    exact = where.backend == "cpu" or model.experts  # rounding may choose other experts
    dtype = torch.float32 if exact else (torch.float16, torch.bfloat16)[seed % 2]
    batch, wide = (Batch(model, dtype, where.device, widen=widen) for widen in (False, True))
    with where.entered(), use_target(TARGETS["sm90"]) if where is INTERPRETER else nullcontext():
        step = batch.bound()
        for _ in range(2):
            for result, expected in zip(batch.stepped(step), wide.expected(), strict=True):
                assert error(result, expected) < _TOLERANCES[dtype], model
            batch.advance()
            wide.advance()


@pytest.mark.parametrize("where", TRITON, ids=str)
def test_a_hybrids_kernels_add_up_products_that_are_split(where, monkeypatch):
    """As those of any model of a real width are, for a few rows."""
    monkeypatch.setattr(gpu_projections, "_SHORTEST_SPLIT", 32)
    model = Model((6, -1, 1), width=96, layers=2, delta_nets=1, gated=True, experts=6, hidden=32, shared=64)
    batch, wide = (Batch(model, device=where.device, widen=widen) for widen in (False, True))
    with where.entered(), use_target(TARGETS["sm90"]) if where is INTERPRETER else nullcontext():
        for result, expected in zip(batch.stepped(), wide.expected(), strict=True):
            assert error(result, expected) < _TOLERANCES[torch.float32]


@pytest.mark.parametrize("joined", [False, True], ids=["apart", "interleaved"])
def test_steps_of_a_delta_net_are_the_ops_on_its_whole_sequence(place, joined):
    batch, count = Batch(Model((0,), delta_nets=1, joined=joined), device=place.device), 6  # the ring wraps
    decoder, (cache,) = batch.decoder, batch.caches
    (layer,) = decoder.layers
    for each in cache:
        each.zero_()
    step, tokens = batch.bound(), []
    for _ in range(count):
        tokens.append(batch.rows.tokens.item())
        step()
        batch.advance()

    net, embedded = layer.attention, decoder.embedding[tokens].double()
    x = F.rms_norm(embedded, (64,), layer.norm.weight.double(), layer.norm.eps)
    outputs = [x @ each.weight.double().T for each in net.inputs]
    if joined:
        qkvz, ba = (each.view(count, 2, -1) for each in outputs)
        q, k, v, _, b, a = (each.flatten(1) for each in (*qkvz.split([24, 24, 32, 32], 2), *ba.chunk(2, 2)))
        inputs = torch.cat([q, k, v], 1)
    else:
        inputs, _, b, a = outputs
    mixed = F.silu(F.conv1d(F.pad(inputs.T, (3, 0)), net.taps.double()[:, None], groups=160)).T
    q, k, v = (
        each.view(1, count, heads, -1) for each, heads in zip(mixed.split([48, 48, 64], 1), (2, 2, 4), strict=True)
    )
    g = -net.a_log.double().exp() * F.softplus(a + net.dt_bias)
    with tw.use_backend("reference"):
        _, state = tw.gated_delta_rule(q, k, v, g[None], b.sigmoid()[None], normalize_qk=True, return_state=True)
    assert error(cache.state[1], state[0]) < 1e-5
    assert error(cache.recent[1], inputs[[4, 5, 2, 3]]) < 1e-5
    assert not any(each[0].any() for each in cache)


@on_cpus
@pytest.mark.parametrize("experts", [0, 2])
@pytest.mark.parametrize("rows", [1, 3, 9])
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_int8_activations(where, format, rows, experts):
    model = Model((9,) * rows, width=96, format=format, packing=(("group_size", 32),), tied=True, experts=experts)
    with where.entered():
        (rounded, *_), (unrounded, *_) = (Batch(model, int8=int8).stepped() for int8 in (True, False))
    exact, *_ = Batch(model, widen=True).expected()
    assert error(unrounded, exact) < 1e-5
    assert (error(rounded, exact) > 1e-4) == (where.name != "portable")
    assert error(rounded, exact) < 0.05


@on_cpus
@pytest.mark.parametrize("lengths", [(290,), (140, -1, 3), tuple(range(20))], ids=len)
@pytest.mark.parametrize(
    "options",
    [
        {"ranks": (8,)},
        {"format": "int4", "packing": (("group_size", 32),), "tied": True},
        {"experts": 4},
        {"experts": 4, "shared": 544, "layers": 2, "delta_nets": 1, "gated": True},
    ],
    ids=["adapters", "int4", "experts", "hybrid"],
)
def test_no_bit_depends_on_the_thread_count(where, lengths, options):
    model = Model(lengths, width=256, hidden=544, vocabulary=1301, capacity=300, softcap=9.0, **options)
    batch, results = Batch(model, torch.bfloat16, int8=True), []
    caches = batch.caches
    for count in (1, 2, 5):
        batch.caches = copy.deepcopy(caches)
        with where.entered(), threads(count):
            results.append(batch.stepped())
    assert results[0][0].abs().max() > 1
    for each in results[1:]:
        assert all(map(torch.equal, each, results[0]))


@pytest.mark.parametrize(
    ("field", "value", "kind", "message"),
    [
        ("tokens", -1, IndexError, "token of row 2 must be from 0 to 82; got -1"),
        ("tokens", 83, IndexError, "token of row 2"),
        ("tokens", 2**32, IndexError, "token of row 2"),
        ("positions", -1, IndexError, "position of row 2"),
        ("positions", 12, IndexError, "position of row 2 must be from 0 to 11"),
        ("lengths", 32, IndexError, "length of row 2 must be from 0 to 31"),
        ("lengths", 2**31 - 1, IndexError, "length of row 2"),
        ("slots", -1, IndexError, "slot of row 2"),
        ("slots", 4, IndexError, "slot of row 2 must be from 0 to 3"),
        ("slots", 3, ValueError, "rows 0 and 2 share slot 3"),
    ],
)
def test_a_bad_index_raises_before_anything_is_written(field, value, kind, message):
    batch = Batch(Model((5, -1, 9), layers=2))
    step, before, indices = batch.bound(), batch.written(), getattr(batch.rows, field)
    good, indices[2] = indices[2].item(), value
    with pytest.raises(kind, match=message):
        step()
    assert all(map(torch.equal, batch.written(), before))

    indices[2] = good
    indices[1] = -1 if field == "lengths" else value  # an idle row may hold anything
    step()
    assert torch.equal(batch.logits[::2], Batch(Model((5, -1, 9), layers=2)).stepped()[0])


def test_only_the_layer_with_the_smallest_cache_refuses_a_length():
    batch = Batch(Model((20,), layers=2))
    last = batch.caches[1]
    batch.caches[1] = last._replace(keys=last.keys[:, :, :20].clone(), values=last.values[:, :, :20].clone())
    before = batch.written()
    with pytest.raises(IndexError, match="length of row 0 must be from 0 to 19"):
        batch.bound()()
    assert all(map(torch.equal, batch.written(), before))


@on_triton
@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("tokens", (-1, 83, 2**32)),
        ("positions", (-1, 12, 2**31 - 1)),
        ("lengths", (300, 301, 2**31 - 1)),
        ("slots", (-1, 5, 2**31 - 1)),
    ],
)
def test_a_bad_index_gives_nan_in_its_row_and_spares_the_others(where, field, values):
    model = Model((5, 9, 0, 3), capacity=300, softcap=3.0)  # whose keys come in pieces
    batch, clean = (Batch(model, torch.float16, where.device) for _ in range(2))
    clean.rows.lengths[1:] = -1
    places = batch.rows.slots[1:].long(), slice(None), batch.rows.lengths[1:].long()
    getattr(batch.rows, field)[1:] = torch.tensor(values)
    with where.entered(), use_target(TARGETS["sm90"]) if where is INTERPRETER else nullcontext():
        (logits, *caches), (expected, *expected_caches) = batch.stepped(), clean.stepped()
    assert logits[1:].isnan().all()
    assert torch.equal(logits[:1], expected)
    for stored, wanted in zip(caches, expected_caches, strict=True):
        if field == "tokens":  # it takes its place in the cache, so the sequence stays NaN
            wanted[places] = torch.nan
        torch.testing.assert_close(stored, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("where", EVERYWHERE, ids=str)
def test_a_bad_slot_reaches_no_state(where):
    batch, clean = (Batch(Model((5, 9, 0), delta_nets=1), device=where.device) for _ in range(2))
    batch.rows.slots[1:], clean.rows.lengths[1:] = torch.tensor([4, -1]), -1
    with where.entered():
        if where.backend == "cpu":
            with pytest.raises(IndexError, match="slot of row 1 must be from 0 to 3"):
                batch.stepped()
        else:
            (logits, *_), (expected, *_) = batch.stepped(), clean.stepped()
            assert logits[1:].isnan().all()
            assert torch.equal(logits[:1], expected)
    assert all(map(torch.equal, batch.written()[1:], clean.written()[1:]))


def test_idle_rows_write_nothing_whatever_they_hold(place):
    batch = Batch(Model((-1, -1, -1), layers=2, delta_nets=1), device=place.device)
    batch.rows.lengths[1] = -(2**31)
    for indices in (batch.rows.tokens, batch.rows.positions, batch.rows.slots):
        indices[2] = 2**31 - 1
    first = 0 if place.backend == "cpu" else 1  # a GPU fills their logits
    before = batch.written()
    batch.bound()()
    assert all(map(torch.equal, batch.written()[first:], before[first:]))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_stays_in_its_row_and_unseen_places_are_not_read(place, dtype):
    model = Model((5, 40), window=10, experts=6, head_dim=24, width=50)
    (clean, *_), batch = Batch(model, dtype, place.device).stepped(), Batch(model, dtype, place.device)
    unused = next(token for token in range(2) if token != batch.rows.tokens[1])
    batch.rows.tokens[0], batch.decoder.embedding[unused] = unused, torch.nan
    for stored in batch.caches[0][:2]:
        stored[:, :, 8:31] = torch.nan  # the second row sees place 31, and those before 8
        stored[0] = torch.nan  # no row's slot
    logits, *_ = batch.stepped()
    assert logits[0].isnan().all()
    assert torch.equal(logits[1], clean[1])


def changed(record, path, change):
    """A copy with `change` applied to the field at `path`."""
    if not path:
        return change(record) if callable(change) else change
    name, _, rest = path.partition(".")
    if name.isdigit():
        return tuple(changed(each, rest, change) if i == int(name) else each for i, each in enumerate(record))
    return record._replace(**{name: changed(getattr(record, name), rest, change)})


def shorter(tensor):
    return tensor[:-1]


def narrower(tensor):
    return tensor[..., :-1].contiguous()


def strided(tensor):
    return tensor.mT.contiguous().mT


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        ("decoder.stream_dtype", torch.float16, "its hidden state torch.float16"),
        ("decoder.layers", (), "no layers"),
        ("decoder.embedding", narrower, "its embedding"),
        ("decoder.embedding", torch.Tensor.half, "its embedding"),
        ("decoder.head.base.weight", narrower, "its head"),
        ("decoder.head.base.bias", shorter, "its head"),
        ("decoder.norm.eps", -1.0, "its head"),
        ("decoder.layers.1.mlp_norm.weight", shorter, "layer 1 has a norm"),
        ("decoder.layers.0.attention.kv_heads", 3, "layer 0 has an attention"),
        ("decoder.layers.0.attention.head_dim", 0, "layer 0 has an attention"),
        ("decoder.layers.0.attention.inputs", shorter, "layer 0 has an attention"),
        ("decoder.layers.0.attention.inputs.1.base.weight", torch.Tensor.half, "layer 0 has an attention"),
        ("decoder.layers.0.attention.output.adapters.0.a", narrower, "layer 0 has an attention"),
        ("decoder.layers.0.attention.output.adapters.0.b", torch.Tensor.double, "layer 0 has an attention"),
        ("decoder.layers.0.attention.output.adapters.0.dropout_p", 1.5, "layer 0 has an attention"),
        ("decoder.layers.0.attention.output.adapters.0", lambda each: Adapter(*each[:4]), "dropout and no seed"),
        ("decoder.layers.0.attention.k_norm.weight", shorter, "layer 0 has a norm of q or k"),
        ("decoder.layers.0.attention.window", (-1, 0), "layer 0 has a window"),
        ("decoder.layers.0.attention.softcap", 0.0, "layer 0 has a soft cap"),
        ("decoder.layers.0.attention.sinks", torch.ones(3), "layer 0 has sinks"),
        ("decoder.layers.0.mlp.inputs", shorter, "layer 0 has an MLP"),
        ("decoder.layers.1.mlp.top_k", 5, "layer 1 has an MLP"),
        ("decoder.layers.1.mlp.down", shorter, "layer 1 has an MLP"),
        ("decoder.layers.1.mlp.gate_up", torch.Tensor.contiguous, "must be contiguous"),
        ("decoder.head.base.weight", strided, "must be contiguous"),
        ("rows.tokens", torch.Tensor.int, "the rows must be"),
        ("rows.slots", shorter, "the rows must be"),
        ("caches", shorter, "1 caches for 2 layers"),
        ("caches.1.values", shorter, "keys or values of layer 1"),
        ("caches.0.keys", torch.Tensor.half, "keys or values of layer 0"),
        ("caches.0.keys", strided, "must be contiguous"),
        ("caches.0.sin", shorter, "rotary tables of layer 0"),
        ("caches.1", lambda each: each._replace(cos=torch.ones(9, 9), sin=torch.ones(9, 9)), "tables of layer 1"),
        ("logits", narrower, "logits must be"),
        ("logits", torch.Tensor.half, "logits must be"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(path, change, message):
    batch = Batch(Model((5, 9), layers=2, bias=True, head_norms=True, ranks=(4,), dropout_p=0.1))
    mixture = Batch(Model((5, 9), experts=4)).decoder.layers[0].mlp
    batch.decoder = changed(batch.decoder, "layers.1.mlp", mixture)
    assert_refused(batch, path, change, message)


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        *[
            (f"decoder.layers.0.attention.{field}", change, "layer 0 has a delta net")
            for field, change in [
                ("inputs", shorter),
                ("inputs", lambda inputs: (*inputs, inputs[0])),
                ("output.weight", narrower),
                ("layout.a.start", lambda start: start + 1),
                ("layout.q.start", -1),
                ("layout.z.stride", -1),
                ("layout.v.stride", 1000),
                ("key_heads", 0),
                ("key_heads", 3),
                ("key_dim", 23),
                ("taps", shorter),
                ("taps", torch.ones(160, 9)),
                ("taps", torch.Tensor.double),
                ("taps_bias", shorter),
                ("a_log", shorter),
                ("dt_bias", shorter),
                ("norm.weight", shorter),
                ("norm", None),
            ]
        ],
        ("decoder.layers.0.attention.taps", strided, "must be contiguous"),
        ("decoder.layers.1.attention.gated", False, "layer 1 has an attention"),
        ("decoder.layers.0.mlp.shared", None, "layer 0 has a shared expert"),
        ("decoder.layers.0.mlp.shared.output.weight", narrower, "layer 0 has a shared expert"),
        ("decoder.layers.0.mlp.shared_gate", Dense(torch.ones(2, 64)), "layer 0 has a shared expert"),
        ("decoder.layers.0.mlp.shared.output.weight", strided, "must be contiguous"),
        ("caches.0.state", torch.Tensor.bfloat16, "states of layer 0"),
        ("caches.0.state", narrower, "states of layer 0"),
        ("caches.0.recent", shorter, "states of layer 0"),
        ("caches.0.recent", torch.Tensor.half, "states of layer 0"),
        ("caches", lambda caches: caches[::-1], "states of layer 0"),
        ("caches", lambda caches: caches[:1] * 2, "keys or values of layer 1"),
    ],
)
def test_what_does_not_fit_a_hybrid_is_refused_by_name(path, change, message):
    batch = Batch(Model((5, 9), layers=2, delta_nets=1, gated=True, bias=True, experts=4, shared=8))
    assert_refused(batch, path, change, message)


def assert_refused(batch, path, change, message):
    batch.bound()
    name, _, rest = path.partition(".")
    setattr(batch, name, changed(getattr(batch, name), rest, change))
    with pytest.raises(ValueError, match=f"decode_step: .*{message}"):
        batch.bound()


@pytest.mark.parametrize(
    "sizes",
    [
        {"head_dim": 258},
        {"heads": 129, "kv_heads": 1},
        {"delta_nets": 1, "head_dim": 257},
        {"delta_nets": 1, "key_dim": 257},
        {"width": 16385},
        {"experts": 1025},
        {"experts": 20, "top_k": 17},
    ],
    ids=lambda sizes: "-".join(sizes),
)
def test_sizes_past_the_kernels_limits_are_refused(sizes):
    with pytest.raises(ValueError, match=r"the step does not take|wider than"):
        Batch(Model((1,), hidden=1, **sizes)).bound()


def test_a_bound_step_reads_its_tensors_where_they_lie():
    batch = Batch(Model((5,), ranks=(4,)))
    step, output = batch.bound(), batch.decoder.layers[0].mlp.output
    output.adapters[0].b.mul_(30)
    expected, *_ = batch.expected()
    output.base.weight.data = torch.empty(1)  # the step keeps the weight that it checked
    step()
    assert error(batch.logits, expected) < 1e-5

    output.adapters[0].a.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        step()


def test_a_damaged_permutation():
    batch = Batch(Model((5,), format="int4", packing=(("group_size", 32), ("permuted", True))))
    step = batch.bound()
    batch.decoder.layers[0].mlp.output.operand.permutation[3] = -7
    step()
    assert batch.logits.isnan().all()
    with pytest.raises(ValueError, match="permutation"):
        batch.bound()
