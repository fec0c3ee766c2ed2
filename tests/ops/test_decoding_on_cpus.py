"""The decoding step on each instruction set of the CPU, beyond its cases."""

import dataclasses
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from places import EVERYWHERE

from tilewright._fused.decoding import bind_step, reference
from tilewright._fused.decoding.cases import Model
from tilewright._fused.decoding.records import Rows
from tilewright._fused.projection import Quantized
from tilewright._kernels.formats import FORMATS
from tilewright._testing.suite import FLOATS, Inputs

on_cpus = pytest.mark.parametrize("where", [place for place in EVERYWHERE if place.backend == "cpu"], ids=str)


class Batch:
    def __init__(self, model, dtype=torch.float32, *, widen=False, int8=False):
        *rows, decoder, self.caches = model(Inputs(dtype, "cpu", widen=widen))[0]
        self.rows, self.decoder = Rows(*rows), with_int8_activations(decoder) if int8 else decoder
        self.logits = torch.zeros(len(model.lengths), model.vocabulary, dtype=self.decoder.dtype)

    def bound(self):
        return bind_step(self.decoder, self.rows, self.caches, self.logits)

    def written(self):
        return [self.logits.clone(), *[each.clone() for cache in self.caches for each in cache[:2]]]

    def stepped(self):
        """The logits of the rows that are not idle, then the caches."""
        self.bound()()
        return [self.logits[self.rows.lengths >= 0], *self.written()[1:]]

    def expected(self):
        logits = reference.decode_step(*self.rows, self.decoder, self.caches)
        return [logits[self.rows.lengths >= 0], *self.written()[1:]]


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


@st.composite
def models(draw):
    capacity, head_dim = draw(st.sampled_from([1, 7, 129, 300])), 2 * draw(st.integers(1, 44))
    window = draw(st.none() | st.integers(1, capacity))
    lengths = st.integers(-1, 3 * capacity if window else capacity - 1)
    kv_heads, format = draw(st.integers(1, 3)), draw(st.sampled_from(["", "", "", *FORMATS]))
    takes_groups = format and FORMATS[format].takes_groups
    experts = draw(st.sampled_from([0, 0, 5]))
    return Model(
        (*draw(st.lists(lengths, max_size=draw(st.sampled_from([0, 5, 30])))), draw(st.integers(0, capacity - 1))),
        width=draw(st.integers(8, 200)),
        hidden=draw(st.integers(1, 600)),
        heads=kv_heads * draw(st.integers(1, 7)),
        kv_heads=kv_heads,
        head_dim=head_dim,
        rotary=2 * draw(st.integers(0, head_dim // 2)),
        capacity=capacity,
        window=window,
        joined=draw(st.booleans()),
        bias=draw(st.booleans()),
        head_norms=draw(st.booleans()),
        after=draw(st.sampled_from([None, "norm", 0.4])),
        activation=draw(st.integers(0, 2)),
        softcap=draw(st.sampled_from([None, 3.0])),
        ranks=draw(st.sampled_from([(), (5,), (16, 1)])),
        format=format,
        packing=(("group_size", 32), ("permuted", draw(st.booleans()))) if takes_groups else (),
        tied=bool(format) and draw(st.booleans()),
        experts=experts,
        normalizes=draw(st.booleans()),
    )


@on_cpus
@settings(max_examples=25)
@given(models())
def test_any_model_matches_float64(where, model):
    if model.tied:  # the embedding is then a bare base
        model = dataclasses.replace(model, ranks=())
    with where.entered():
        results = Batch(model).stepped()
    for result, exact in zip(results, Batch(model, widen=True).expected(), strict=True):
        assert error(result, exact) < 3e-5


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
    [{"ranks": (8,)}, {"format": "int4", "packing": (("group_size", 32),), "tied": True}, {"experts": 4}],
    ids=["adapters", "int4", "experts"],
)
def test_no_bit_depends_on_the_thread_count(where, lengths, options):
    model = Model(lengths, width=256, hidden=544, vocabulary=1301, capacity=300, softcap=9.0, **options)
    batch, results = Batch(model, torch.bfloat16, int8=True), []
    for count in (1, 2, 5):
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


def test_idle_rows_write_nothing():
    batch = Batch(Model((-1, -1)))
    before = batch.written()
    batch.bound()()
    assert all(map(torch.equal, batch.written(), before))


@on_cpus
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_stays_in_its_row_and_unseen_places_are_not_read(where, dtype):
    model = Model((5, 9), experts=6, head_dim=24, width=50)
    with where.entered():
        (clean, *_), batch = Batch(model, dtype).stepped(), Batch(model, dtype)
        assert batch.rows.tokens[0] != batch.rows.tokens[1]
        batch.decoder.embedding[batch.rows.tokens[0]] = torch.nan
        for stored in batch.caches[0][:2]:
            stored[:, :, 9:] = torch.nan
        logits, *_ = batch.stepped()
    assert logits[0].isnan().all()
    assert torch.equal(logits[1], clean[1])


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
