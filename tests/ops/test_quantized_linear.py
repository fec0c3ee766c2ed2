"""`linear` and `lora_linear` on packed weights, beyond their cases."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from places import EVERYWHERE, TRITON
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright._fused.linear import project
from tilewright._fused.projection import Quantized
from tilewright._kernels import product
from tilewright._kernels.formats import FORMATS, NAMES
from tilewright._ops.lora.cases import quantized_layer
from tilewright._ops.matmul.cases import packed_layer
from tilewright._ops.quantize.tensor import operand_of
from tilewright._runtime import cpu
from tilewright._runtime.replay import CALLS_BEFORE_WATCHING
from tilewright._testing.suite import FLOATS


def with_adapter(x, weight, bias=None):
    """An adapter that adds nothing."""
    return tw.lora_linear(x, weight, x.new_ones(2, x.shape[-1]), x.new_zeros(weight.shape[0], 2), bias)


BOTH = pytest.mark.parametrize("function", [tw.linear, with_adapter])


@pytest.mark.parametrize("format", NAMES)
def test_each_format_with_few_rows_and_many(native, format):
    for rows in (1, 70):
        native.check("quantized_linear", packed_layer(format, rows, 256, 48, bias=True), torch.bfloat16)
    native.check("lora_linear", quantized_layer(format, 70, 256, 48), torch.bfloat16)


@pytest.mark.parametrize("where", EVERYWHERE, ids=str)
@settings(max_examples=15)
@given(data=st.data())
def test_any_shape_and_scheme(where, data):
    spec = FORMATS[data.draw(st.sampled_from([*NAMES, "int4", "int4", "int8"]))]
    options = {name: data.draw(st.booleans()) for name in ("bias", "permuted", "scale_by_row")}
    if spec.takes_groups:
        options["group_size"] = data.draw(st.sampled_from([None, -1, 7, 32, 64]))
    if spec.element.kind == "integer":
        options |= {name: data.draw(st.booleans()) for name in ("symmetric", "int8")}
    rows, outputs = data.draw(st.integers(1, 40)), data.draw(st.integers(1, 70))
    inputs = data.draw(st.one_of(st.integers(1, 150), st.sampled_from([128, 288, 512])))
    arguments = packed_layer(spec.name, rows, inputs, outputs, **options)
    where.check("quantized_linear", arguments, data.draw(st.sampled_from(FLOATS)))


@BOTH
def test_the_backward_keeps_no_expanded_weight(native, function):
    x, saved = torch.randn(2, 256, device=native.device, requires_grad=True), []
    weight = tw.quantize(torch.randn(128, 256, device=native.device), "int4")
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept):
        seen = tw.explain(function, x, weight)
    assert seen.backend == native.backend
    assert max(saved, key=lambda kept: kept.nbytes).data_ptr() == weight.data.data_ptr()
    seen.result.sum().backward()
    torch.testing.assert_close(x.grad, tw.dequantize(weight).sum(0).expand_as(x), rtol=1e-4, atol=1e-4)


@BOTH
def test_autocast(native, function):
    x, bias = (torch.randn(shape, device=native.device, requires_grad=True) for shape in ((3, 256), (48,)))
    weight = tw.quantize(torch.randn(48, 256, device=native.device), "nf4")
    with torch.autocast(native.device, torch.bfloat16):
        y = function(x, weight, bias)
    assert torch.equal(y, function(x.bfloat16(), weight, bias))
    assert [grad.dtype for grad in torch.autograd.grad(y.sum(), (x, bias))] == [torch.float32] * 2


def test_int8_activations_round_only_a_cpus_forward(native):
    x = torch.randn(20, 256, device=native.device, requires_grad=True)
    weight = tw.quantize(torch.randn(48, 256, device=native.device), "int4")
    exact, rounded = tw.linear(x, weight), tw.linear(x, weight, activations="int8")
    assert (rounded - exact).norm() < 0.01 * exact.norm()
    if native.device == "cuda" or "avx2" in cpu.USABLE_ISAS:
        assert torch.equal(rounded, exact) == (native.device == "cuda")
    assert torch.equal(*(torch.autograd.grad(y, x, exact.detach())[0] for y in (exact, rounded)))


@pytest.mark.parametrize("format", ["int4", "nf4"])
def test_explain_says_why_activations_are_not_rounded(format):
    x, weight, stack = torch.randn(3, 64), *(tw.quantize(torch.randn(*each, 16, 64), format) for each in ((), (2,)))
    calls = [
        lambda: tw.linear(x, weight, activations="int8"),
        lambda: tw.grouped_matmul(x, stack.mT, torch.tensor([1, 2]), activations="int8"),
        lambda: project(x, Quantized(operand_of(weight, True))),
    ]
    for call in calls:
        notes = [note for note in tw.explain(call).notes if "not rounded, since" in note]
        assert len(notes) == (format == "nf4") or cpu.active_isa() not in ("avx2", "avx512")
    assert not [note for note in tw.explain(tw.linear, x, weight).notes if "rounded" in note]


@pytest.mark.parametrize(("rows", "width"), [(1, 256), (1, 1024), (100, 256), (100, 1024)])
def test_a_repeated_call_reads_the_tensors_that_it_is_given(native, rows, width):
    kept = []  # or the next tensors would take these ones' addresses
    for format in sorted(["int4", "nf4"] * (CALLS_BEFORE_WATCHING + 3)):  # of the same shapes and dtypes
        x, dense = (torch.randn(count, width, device=native.device).bfloat16() for count in (rows, 48))
        kept.append((x, weight := tw.quantize(dense.float() * width**-0.5, format, group_size=64)))
        torch.testing.assert_close(tw.linear(x, weight).float(), x.float() @ tw.dequantize(weight).T, rtol=0, atol=0.04)


def test_the_second_derivative_and_the_count_of_operations(native):
    x = torch.randn(3, 64, device=native.device, requires_grad=True)
    weight = tw.quantize(torch.randn(16, 64, device=native.device) / 8, "int4", symmetric=False)
    with FlopCounterMode(display=False) as counter:
        (dx,) = torch.autograd.grad(tw.linear(x, weight).square().sum() / 2, x, create_graph=True)
    assert counter.get_total_flops() == 2 * (2 * 3 * 64 * 16)
    values = tw.dequantize(weight)
    torch.testing.assert_close(torch.autograd.grad(dx.sum(), x)[0], torch.ones_like(x) @ values.T @ values)


@BOTH
@pytest.mark.parametrize("format", ["int4", "int8", "nf4", "nvfp4", "fp8_e4m3"])
def test_a_nan_in_the_weight_spoils_only_its_output(native, function, format):
    values = torch.randn(48, 256, device=native.device)
    values[5, 130] = torch.nan
    y = function(torch.randn(2, 256, device=native.device).bfloat16(), tw.quantize(values.bfloat16(), format))
    assert y.isnan().nonzero().tolist() == [[0, 5], [1, 5]]


@BOTH
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q: tw.quantize(torch.ones(5, 9), "int4"), ValueError, r"weight must have shape \(N, 8\); got \(5, 9\)"),
        (lambda q: tw.quantize(torch.ones(2, 5, 8), "int4"), ValueError, r"weight must have shape \(N, 8\)"),
        (lambda q: q.to("meta"), ValueError, "weight must be on cpu"),
        (lambda q: dataclasses.replace(q, data=q.data[:4]), ValueError, r"data must have shape \(5, 4\)"),
        (lambda q: dataclasses.replace(q, group_size=2), ValueError, r"block_scales must have shape \(5, 4\)"),
        (lambda q: dataclasses.replace(q, zero_points=q.block_scales), TypeError, "zero_points must be a torch.int8"),
        (lambda q: dataclasses.replace(q, permutation=torch.arange(1, 9).int()), ValueError, "permutation must hold"),
        (lambda q: dataclasses.replace(q, permutation=torch.ones(8).int()), ValueError, "permutation must hold"),
        (lambda q: dataclasses.replace(q, permutation=torch.arange(-1, 7).int()), ValueError, "permutation must hold"),
    ],
)
def test_a_bad_weight_is_named(function, change, error, message):
    with pytest.raises(error, match=f"^(lora_|quantized_)?linear: {message}"):
        function(torch.ones(3, 8), change(tw.quantize(torch.ones(5, 8), "int4")))


@BOTH
@pytest.mark.parametrize("where", TRITON, ids=str)
@pytest.mark.parametrize("index", [-1, 2**30])
def test_a_permutation_out_of_range_gives_nan_on_a_gpu(where, function, index, monkeypatch):
    monkeypatch.setattr(product, "check_permutation", lambda *_: None)  # the interpreter's tensors would be checked
    x = torch.randn(3, 256, device=where.device).bfloat16().requires_grad_()
    weight = tw.quantize(torch.randn(48, 256, device=where.device).bfloat16(), "int4")
    weight.permutation = torch.arange(256, dtype=torch.int32, device=where.device)
    weight.permutation[5] = index
    with where.entered():
        y = function(x, weight)
        (dx,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert y.isnan().all()
    assert dx[:, 5].isnan().all()


def test_bad_activations_are_named():
    x, weight = torch.ones(3, 8), torch.ones(5, 8)
    with pytest.raises(ValueError, match=r"^linear: activations must be one of .*got 'int4'"):
        tw.linear(x, tw.quantize(weight, "int4"), activations="int4")
    with pytest.raises(ValueError, match=r"^linear: activations must be None"):
        tw.linear(x, weight, activations="int8")
