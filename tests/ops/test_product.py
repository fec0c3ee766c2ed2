"""The product that ops and projections build on: its operands, its epilogue and its plan."""

import pytest
import torch
from places import ON_HOPPER, TRITON

import tilewright as tw
from tilewright._kernels.formats import FORMATS
from tilewright._kernels.product import ACCUMULATE, Epilogue, Term, plan, product
from tilewright._ops.quantize.tensor import operand_of
from tilewright._runtime import cpu, targets
from tilewright._testing.suite import FLOATS


def packed(matrix, format):
    """As an operand, and its values in float32."""
    q = tw.quantize(matrix, format)
    return operand_of(q), tw.dequantize(q)


def assert_is_product(out, a, b, added=0.0):
    exact = a.double() @ b.double() + added
    assert (out - exact).abs().max() <= 4 * torch.finfo(out.dtype).eps * exact.abs().max()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(2, 37), (40, 37), (40, 48)])
def test_every_epilogue(native, dtype, wide, accumulate, rows, columns):
    a, b = (torch.randint(-1, 2, shape, device=native.device).to(dtype) for shape in ((rows, 300), (columns, 300)))
    bias = torch.arange(columns, device=native.device).float()
    canvas = torch.full((rows, columns + 3), 5, dtype=torch.float32 if wide else dtype, device=native.device)
    with torch.autocast(native.device, torch.float16):
        product("test", a, b.T, canvas[:, :columns], Epilogue(bias, accumulate))
    assert torch.equal(canvas[:, :columns].double(), a.double() @ b.double().T + bias + 5 * accumulate)
    assert canvas[:, columns:].eq(5).all()


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_in_each_format_serves_the_forward_and_the_backward(place, format):
    weight, values = packed(torch.randn(48, 80, device=place.device), format)
    x, dy = torch.randn(20, 80, device=place.device), torch.randn(20, 48, device=place.device)
    product("test", x, weight.T, y := torch.empty_like(dy))
    product("test", dy, weight, dx := torch.empty_like(x))
    assert_is_product(y, x, values.T)
    assert_is_product(dx, dy, values)


def test_both_operands_may_be_packed(native):
    (a, left), (b, right) = (packed(torch.randn(40, 64, device=native.device), name) for name in ("fp8_e4m3", "nvfp4"))
    product("test", a, b.T, out := left.new_empty((40, 40)))
    assert_is_product(out, left, right.T)
    assert "expanded first" in plan(a, b.T, out).reason


@pytest.mark.parametrize(
    ("rows", "k_major", "kernel"), [(1, True, "dot"), (1, False, "axpy"), (12, True, "dot"), (12, False, "panels")]
)
def test_the_plan_on_a_cpu(rows, k_major, kernel):
    a, out, weight = torch.empty(rows, 96), torch.empty(rows, 96), torch.ones(96, 96)
    operand, _ = packed(weight, "mxfp4")
    with tw.use_backend("cpu"):
        dense, decoded = (plan(a, b.T if k_major else b, out) for b in (weight, operand))
    in_registers = k_major and rows == 1 and cpu.active_isa() != "portable"
    in_panels = rows == 12 and cpu.active_isa().startswith("avx512")  # which wide vectors reach with fewer rows
    assert (dense.kernel, decoded.kernel) == (
        kernel,
        "packed dot" if in_registers else "panels" if in_panels else kernel,
    )
    assert dense.tile.block_m == rows
    assert ("decodes" in dense.reason, "decodes" in decoded.reason) == (False, True)


@pytest.mark.skipif(not TRITON, reason="needs Triton")
@pytest.mark.parametrize(
    ("rows", "columns", "size_k", "block_m", "splits", "reason"),
    [
        (4, 512, 4096, 16, True, "few rows"),
        (256, 256, 256, 64, False, "would not fill"),
        (8192, 8192, 256, 128, False, "large tiles fill"),
        (8192, 8193, 256, 64, False, "not aligned"),
    ],
)
def test_the_plan_on_a_gpu(rows, columns, size_k, block_m, splits, reason):
    shapes = (rows, size_k), (size_k, columns), (rows, columns)
    a, b, out = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    with targets.use_target(targets.TARGETS["sm80"]), tw.use_backend("triton"):
        chosen, accumulating = plan(a, b, out), plan(a, b, out, ACCUMULATE)
    assert (chosen.kernel, chosen.tile.block_m, chosen.split_k > 1) == ("portable", block_m, splits)
    assert reason in chosen.reason
    assert accumulating.split_k == 1


def test_the_plan_names_the_vendor_exactly_when_it_runs(native):
    x = torch.randn(64, 64, device=native.device)
    chosen, seen = plan(x, x, torch.empty_like(x)), tw.explain(product, "test", x, x, torch.empty_like(x))
    assert [chosen.reason in call.reason for call in seen.calls] == [True] * (chosen.kernel == "vendor")
    with tw.use_backend(native.backend):
        assert plan(x, x, torch.empty_like(x)).kernel != "vendor"


def assert_adds_up(device, dtype, rows, columns, sizes, *, transposed, residual, bias=False):
    """Returns the kernel."""

    def random(*shape):
        return torch.randn(shape, device=device).to(dtype)

    first, *terms = (Term(random(rows, k), random(columns, k).T if transposed else random(k, columns)) for k in sizes)
    out = torch.full((rows, columns), torch.nan, dtype=dtype, device=device)
    epilogue = Epilogue(random(columns) if bias else None, False, random(*out.shape) if residual else None, (*terms,))
    product("test", *first, out, epilogue)
    added = [each.double() for each in (epilogue.bias, epilogue.residual) if each is not None]
    exact = sum([*(a.double() @ b.double() for a, b in (first, *terms)), *added])
    assert (out - exact).abs().max() <= 2 * len(sizes) * torch.finfo(dtype).eps * exact.abs().max()
    return plan(*first, out, epilogue).kernel


@pytest.mark.parametrize(
    ("sizes", "residual", "bias"), [((40,), True, True), ((40, 9, 16), True, False), ((7, 16), False, True)]
)
def test_terms_and_a_residual(place, sizes, residual, bias):
    assert_adds_up(place.device, torch.bfloat16, 19, 33, sizes, transposed=bias, residual=residual, bias=bias)


@pytest.mark.skipif(not ON_HOPPER, reason="needs Hopper")
@pytest.mark.parametrize(("transposed", "residual"), [(True, True), (True, False), (False, False)])
def test_terms_share_an_accumulator_on_hopper(transposed, residual):
    for rows, columns, sizes in [(4200, 1000, (264, 16)), (16390, 520, (64, 8, 200, 48)), (12600, 1024, (8, 192, 72))]:
        options = {"transposed": transposed, "residual": residual}
        assert assert_adds_up("cuda", torch.bfloat16, rows, columns, sizes, **options) == "hopper sum"
