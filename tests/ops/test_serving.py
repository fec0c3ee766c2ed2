"""The norms and RoPE that write into the caller's tensors, on random sizes and at float8's limits."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright._ops.norm_into import cases as norm_cases
from tilewright._ops.rope_into import cases as rope_cases
from tilewright._ops.rope_into import rope_into
from tilewright._testing.comparison import Expected, nearest_float8
from tilewright._testing.suite import FLOATS

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES, OUTS = st.sampled_from(FLOATS), st.sampled_from([None, *FLOAT8])


@settings(max_examples=10)
@given(st.integers(1, 5), st.integers(2, 150), DTYPES, OUTS, st.booleans(), st.booleans(), st.sampled_from([0, 1, 16]))
def test_any_norm(place, rows, width, dtype, out, added, layer, gap):
    arguments = norm_cases._rows(rows, width, out=out, added=added, layer=layer, gap=gap)
    place.check("norm_into", arguments, dtype, adapter=norm_cases._on_copies)


@settings(max_examples=10)
@given(st.integers(1, 3), st.integers(1, 40), st.integers(0, 70), DTYPES, OUTS, st.integers(0, 3), st.booleans())
def test_any_rotation(place, tokens, pairs, rest, dtype, out, page_size, interleaved):
    arguments = rope_cases._tokens(tokens, (3, 2), (2 * pairs, rest, 19), out, page_size, interleaved=interleaved)
    place.check("rope_into", arguments, dtype, adapter=rope_cases._on_copies)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_rounds_ties_to_even_and_saturates(place, dtype):
    largest = torch.finfo(dtype).max
    values = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    values = values[values.isfinite()]
    x = torch.cat((values, (values[1:] + values[:-1]) / 2, torch.tensor([2 * largest, math.inf, math.nan])))
    x = torch.cat((x, -x)).view(1, 1, -1).to(place.device)
    out, table = torch.empty_like(x, dtype=dtype), x.new_empty(1, 0)
    rope_into(table, table.new_zeros(1).int(), [x[..., :0], x], [x[..., :0]], [out[..., :0], out], [out[..., :0]])
    torch.testing.assert_close(
        out.float(), x.clamp(-largest, largest).to(dtype).float(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(("value", "passes"), [(1.0, True), (1.125, False), (0.0, False), (math.nan, False)])
def test_only_the_nearest_float8_passes(value, passes):
    result, exact = torch.tensor([value, 448]).to(FLOAT8[0]), torch.tensor([1.06, 900]).double()
    expected = Expected("output 0", result.shape, result.dtype, exact, exact, torch.float16, lambda: ((), {}))
    assert nearest_float8(result, expected).passed == passes
