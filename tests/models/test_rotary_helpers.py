"""The families' rotary helpers, and `rope` in their place."""

import importlib
import types

import pytest
import torch
from transformers.models.llama import modeling_llama

import tilewright as tw
from tilewright._models.rotary import Helper

HEADS_FIRST, HEADS_LAST = [(2, 4, 5, 16), (2, 1, 5, 16)], [(2, 5, 4, 16), (2, 5, 1, 16)]
# A family, its helper, and the shapes of the heads and of the tables. One table is complex.
HELPERS = [
    ("llama", "apply_rotary_pos_emb", HEADS_FIRST, [(1, 5, 16)] * 2, {}),
    ("llama", "apply_rotary_pos_emb", HEADS_LAST, [(2, 5, 16)] * 2, {"unsqueeze_dim": 2}),
    ("olmo2", "apply_rotary_pos_emb", HEADS_FIRST, [(2, 5, 16)] * 2, {}),
    ("gpt_neox", "apply_rotary_pos_emb", HEADS_FIRST, [(2, 5, 4)] * 2, {}),
    ("nemotron", "apply_rotary_pos_emb", HEADS_FIRST, [(2, 5, 8)] * 2, {}),
    ("cohere", "apply_rotary_pos_emb", HEADS_FIRST, [(2, 5, 16)] * 2, {}),
    ("glm4", "apply_rotary_pos_emb", HEADS_FIRST, [(2, 5, 8)] * 2, {}),
    ("glm4v", "apply_rotary_pos_emb", HEADS_FIRST, [(2, 5, 8)] * 2, {}),
    ("ernie4_5", "apply_rotary_pos_emb", HEADS_FIRST, [(2, 5, 16)] * 2, {}),
    ("modernbert", "apply_rotary_pos_emb", HEADS_FIRST, [(2, 5, 16)] * 2, {}),
    ("gpt_oss", "apply_rotary_pos_emb", HEADS_FIRST, [(2, 5, 8)] * 2, {}),
    ("deepseek_v3", "apply_rotary_pos_emb_interleave", HEADS_FIRST, [(2, 5, 16)] * 2, {}),
    ("deepseek_v2", "apply_rotary_emb", HEADS_FIRST, [(2, 5, 8)], {}),
    ("llama4", "apply_rotary_emb", HEADS_LAST, [(2, 5, 8)], {}),
    ("gemma4", "apply_rotary_pos_emb", HEADS_LAST[:1], [(2, 5, 16)] * 2, {"unsqueeze_dim": 2}),
    ("gemma4", "apply_multidimensional_rope", HEADS_LAST[:1], [(2, 5, 16)] * 2, {"position_ids": torch.zeros(2, 5, 2)}),
    ("qwen3_vl", "apply_rotary_pos_emb_vision", [(5, 4, 16)] * 2, [(5, 16)] * 2, {}),
    ("sam3", "apply_rotary_pos_emb_2d", HEADS_FIRST, [(5, 16)] * 2, {}),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("family", "name", "heads", "tables", "options"), HELPERS, ids=[each[0] for each in HELPERS])
def test_a_helper_has_stocks_values_gradients_and_dtypes(native, family, name, heads, tables, options, dtype):
    helper = Helper(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)
    heads = [torch.randn(shape, device=native.device).to(dtype).requires_grad_() for shape in heads]
    kind = torch.complex64 if len(tables) == 1 else torch.float32
    tables = [torch.randn(shape, dtype=kind).to(native.device) for shape in tables]  # no two angles are alike

    def results(function):
        rotated = function(*heads, *tables, **options)
        rotated = rotated if isinstance(rotated, tuple) else (rotated,)
        weights = [torch.arange(x.numel(), device=x.device).view(x.shape).cos().to(x.dtype) for x in rotated]
        return *rotated, *torch.autograd.grad(rotated, heads, weights)

    assert helper.why_it_stays() == ""
    seen = tw.explain(results, helper.wide)
    assert {(call.op, call.backend) for call in seen.calls} == {("rope", native.backend)}
    assert not seen.notes
    tolerance = 1e-5 if dtype is torch.float32 else 3e-2
    torch.testing.assert_close(seen.result, results(helper.stock), rtol=tolerance, atol=tolerance)


SOURCE = """
def turn(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)

def spin(a, b, c, s, flag=None):
    c, s = c[:, None], s[:, None]
    return a * c + turn(a) * s, s * turn(b) + c * b
"""


def helper_from(source):
    file = types.ModuleType("remote_code")
    exec(f"import torch\n{source}", vars(file))
    return Helper(file, "spin")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(-x[", "(x["),
        ("+ turn(a)", "- turn(a)"),
        ("turn(b)", "turn(a)"),
        ("c * b", "s * b"),
        ("dim=-1", "dim=-2"),
        ("// 2 :]", "// 4 :]"),
        ("s[:, None]", "s[None]"),
        ("s[:, None]", "s[:, None].to(flag.dtype)"),
        ("s[:, None]", "s[:, None].half()"),
        ("s[:, None]", "-s[:, None] if flag else s[:, None]"),
    ],
)
def test_a_helper_that_differs_stays(old, new):
    assert helper_from(SOURCE).why_it_stays() == ""
    assert old in SOURCE
    assert helper_from(SOURCE.replace(old, new)).why_it_stays()


def test_a_branch_on_none_is_taken_as_written():
    helper = helper_from(SOURCE.replace("s[:, None]", "-s[:, None] if flag is None else s[:, None]"))
    arguments = [torch.randn(shape) for shape in (*HEADS_FIRST, (2, 5, 16), (2, 5, 16))]
    assert helper.why_it_stays() == ""
    for flag in (None, 1):
        seen = tw.explain(helper.wide, *arguments, flag=flag)
        assert bool(seen.calls) == (flag == 1)
        torch.testing.assert_close(seen.result, helper.stock(*arguments, flag=flag))


@pytest.mark.parametrize("table", [(2, 1, 16), (2, 5, 1), (5, 16), (2, 5, 8)], ids=str)
def test_tables_that_broadcast_otherwise_give_stocks_result_or_an_error(table):
    helper = Helper(modeling_llama, "apply_rotary_pos_emb")
    helper.read()
    arguments = [torch.randn(shape) for shape in ((2, 5, 5, 16), (2, 5, 5, 16), table, table)]
    if table[-1] == 8:
        with pytest.raises(ValueError, match="as wide as the heads"):
            helper.wide(*arguments)
    else:
        torch.testing.assert_close(helper.wide(*arguments), helper.stock(*arguments))


def test_a_function_around_a_rotation_sees_the_globals_of_now():
    around = "GAIN = 1\ndef spin(*args):\n    return GAIN * inner(*args)[0]"
    helper = helper_from(SOURCE.replace("def spin", "def inner") + around)
    arguments = [torch.randn(shape) for shape in (*HEADS_FIRST, (2, 5, 16), (2, 5, 16))]
    assert helper.why_it_stays() == ""
    assert tw.explain(helper.wide, *arguments).calls
    helper.modeling.GAIN = 2
    torch.testing.assert_close(helper.wide(*arguments), helper.stock(*arguments))
