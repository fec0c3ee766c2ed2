"""Products with packed weights in Triton: each way of decoding, at each tile."""

import pytest
import torch
from places import GPUS, ON_HOPPER, TRITON

import tilewright as tw
from tilewright._kernels.product import STORE, Epilogue, Term, plan, product
from tilewright._ops.quantize.reference import values_of
from tilewright._ops.quantize.tensor import operand_of
from tilewright._runtime import targets

on_triton = pytest.mark.parametrize("where", TRITON, ids=str)
SCHEMES = {
    "int4": {"format": "int4"},
    "int4 with zeros": {"format": "int4", "group_size": 32, "symmetric": False},
    "int8": {"format": "int8"},
    "int8 with zeros": {"format": "int8", "group_size": 48, "symmetric": False},
    "nf4": {"format": "nf4"},
    "nf4 by row": {"format": "nf4", "group_size": -1},
    **{name: {"format": name} for name in ("mxfp4", "nvfp4", "fp8_e4m3", "fp8_e5m2", "mxfp8")},
}


def weight(rows, width, device, dtype=torch.bfloat16, **scheme):
    return operand_of(tw.quantize(torch.randn(rows, width, device=device).to(dtype), **scheme))


def assert_near(out, exact, dtype):
    assert (out - exact).abs().max() <= 1.5 * torch.finfo(dtype).eps * exact.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 100])
@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [(name, torch.bfloat16) for name in SCHEMES]
    + [(name, torch.float16) for name in ("int4 with zeros", "int8", "nvfp4", "fp8_e4m3")],
)
def test_each_column_of_a_weight_is_decoded(scheme, dtype, rows):
    w = weight(200, 1056, "cuda", dtype, **SCHEMES[scheme])
    identity, found = torch.eye(1056, dtype=dtype, device="cuda"), torch.empty(1056, 200, dtype=dtype, device="cuda")
    for x, out in zip(identity.unfold(0, rows, rows).mT, found.unfold(0, rows, rows).mT, strict=True):
        product("test", x, w.T, out)
    assert plan(x, w.T, out).kernel == ("packed hopper" if ON_HOPPER and rows > 32 else "packed")
    exact, done = values_of(w).T, 1056 // rows * rows
    info = torch.finfo(dtype)
    torch.testing.assert_close(found[:done].float(), exact[:done], rtol=1.5 * info.eps, atol=info.tiny)


@on_triton
@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize("rows", [5, 13, 20, *([50, 100, 300] if GPUS else [])])
def test_the_epilogue_at_each_tile(where, rows, splits):
    w, x = weight(40, 1120, where.device, format="int4"), torch.randn(rows, 1120, device=where.device).bfloat16()
    bias, canvas = (30 * torch.randn(size, device=where.device).bfloat16() for size in (40, (rows, 43)))
    out, before, epilogue = canvas[:, :40].clone() if splits else canvas[:, :40], canvas.clone(), Epilogue(bias, True)
    with where.entered(), targets.use_target(targets.target_of(x) if GPUS else targets.TARGETS["sm90"]):
        assert (plan(x, w.T, out, epilogue).split_k > 1) == splits or rows > 32
        product("test", x, w.T, out, epilogue)
    assert_near(out, x.double() @ values_of(w).double().T + bias + before[:, :40], x.dtype)
    assert torch.equal(canvas[:, 40:], before[:, 40:])


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int4", "nf4"])
@pytest.mark.parametrize("rows", [5, 300, 1500])
def test_a_term_that_is_zero_changes_no_more_than_the_order_of_a_sum(format, rows):
    w, x = weight(9000, 1024, "cuda", format=format), torch.randn(rows, 1024, device="cuda").bfloat16()
    term = Term(x[:, :16], x.new_zeros(9000, 16).T)
    product("test", x, w.T, plain := x.new_empty(rows, 9000))
    product("test", x, w.T, adapted := x.new_empty(rows, 9000), Epilogue(terms=(term,)))
    assert_near(plain, x.double() @ values_of(w).double().T, x.dtype)
    assert (plain != adapted).float().mean() <= (0.01 if rows > 1024 else 0)


@pytest.mark.skipif(not TRITON, reason="needs Triton")
@pytest.mark.parametrize(
    ("target", "format", "rows", "adapted", "kernel"),
    [
        ("sm90", "int4", 32, False, "packed"),
        ("sm90", "nf4", 1, True, "packed"),
        ("sm90", "mxfp6", 2000, False, ""),
        ("sm80", "int4", 128, False, "packed"),
        ("sm80", "int4", 129, False, ""),
        ("gfx1151", "int4", 64, False, "packed"),
        *(
            [
                ("sm90", "nf4", 33, True, "packed hopper"),
                ("sm90", "int4", 2000, False, "packed hopper"),
                ("sm90", "int4", 2000, True, ""),
                ("sm90", "nf4", 2000, False, ""),
            ]
            if ON_HOPPER
            else []
        ),
    ],
)
def test_the_plan_says_when_a_weight_is_expanded(target, format, rows, adapted, kernel):
    device = TRITON[0].device
    w, x = weight(128, 256, device, format=format), torch.empty(rows, 256, dtype=torch.bfloat16, device=device)
    epilogue = Epilogue(terms=(Term(x[:, :16], x.new_empty(128, 16).T),)) if adapted else STORE
    with targets.use_target(targets.TARGETS[target]), tw.use_backend("triton"):
        chosen = plan(x, w.T, x.new_empty(rows, 128), epilogue)
    assert chosen.kernel == kernel if kernel else "expanded first" in chosen.reason
