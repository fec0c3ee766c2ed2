"""Kernels take their numbers as float32, so a number that it cannot hold is refused by name."""

import math
import sys

import pytest
import torch

import tilewright as tw

ROWS, LABELS = torch.linspace(-2, 2, 32).view(4, 8), torch.arange(4)
HEADS = ROWS[None, None]


def clip(x, max_norm=1.0, **options):
    parameter = torch.zeros_like(x, requires_grad=True)
    parameter.grad = x.clone()
    tw.clip_grad_norm_([parameter], max_norm, **options)
    return parameter.grad


def adamw(x, **options):
    parameter = x.clone().requires_grad_()
    parameter.grad = x.flip(0)
    tw.optim.AdamW([parameter], **options).step()
    return parameter.detach()


def experts(x, **options):
    weight = x.repeat(2, 1)[None]
    return tw.grouped_swiglu(x, weight, weight, weight, torch.tensor([4], device=x.device), **options)


DIVISORS = [
    ("softcap", lambda **given: tw.cross_entropy(ROWS, LABELS, **given)),
    ("softcap", lambda **given: tw.attention(HEADS, HEADS, HEADS, **given)),
    ("temperature", lambda **given: tw.linear_logprobs(ROWS, ROWS, LABELS, **given)),
    ("teacher_softcap", lambda **given: tw.linear_divergence(ROWS, ROWS, ROWS, ROWS, **given)),
    ("temperature", lambda **given: tw.losses.nt_xent_loss(ROWS, LABELS, **given)),
    ("alpha", lambda **given: experts(ROWS, **given)),
    ("norm_type", lambda **given: clip(ROWS, **given)),
]
FACTORS = [
    ("eps", lambda **given: adamw(ROWS, **given)),
    ("eps", lambda **given: tw.rms_norm(ROWS, **given)),
    ("eps", lambda **given: tw.layer_norm(ROWS, **given)),
    ("z_loss", lambda **given: tw.cross_entropy(ROWS, LABELS, **given)),
    ("weight_offset", lambda **given: tw.rms_norm(ROWS, ROWS[0], **given)),
    ("gamma", lambda **given: tw.losses.focal_loss(ROWS, LABELS, **given)),
    ("lr", lambda **given: adamw(ROWS, **given)),
]


@pytest.mark.parametrize(("name", "call"), DIVISORS + FACTORS)
def test_a_number_that_overflows_is_refused(name, call):
    with pytest.raises(ValueError, match=rf"{name} must be .*finite in float32; got 1e\+39"):
        call(**{name: 1e39})


@pytest.mark.parametrize(("name", "call"), DIVISORS)
def test_a_divisor_that_underflows_is_refused(name, call):
    with pytest.raises(ValueError, match=rf"{name} must be .*positive.* in float32; got 1e-50"):
        call(**{name: 1e-50})


def test_an_eps_that_underflows_is_taken():
    torch.testing.assert_close(tw.rms_norm(ROWS, eps=1e-50), ROWS * ROWS.square().mean(1, keepdim=True).rsqrt())


def test_an_integer_past_any_float_is_refused():
    with pytest.raises(ValueError, match="cross_entropy: z_loss must be finite in float32"):
        tw.cross_entropy(ROWS, LABELS, z_loss=10**400)


def test_a_number_must_fit_once_it_is_divided_by_the_temperature():
    with pytest.raises(ValueError, match="linear_logprobs: softcap / temperature must be positive and finite"):
        tw.linear_logprobs(ROWS, ROWS, LABELS, softcap=1e38, temperature=0.1)


@pytest.mark.parametrize("limit", [math.inf, sys.float_info.max])
def test_a_limit_past_float32_is_no_limit(native, limit):
    x = ROWS.to(native.device)
    torch.testing.assert_close(clip(x, limit), x)
    torch.testing.assert_close(adamw(x, max_grad_norm=limit), adamw(x))
    torch.testing.assert_close(experts(x, limit=limit), experts(x))
    torch.testing.assert_close(tw.losses.huber_loss(x, -x, min(limit, 1e300)), 2 * x.square().mean())
