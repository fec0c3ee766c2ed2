import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from places import EVERYWHERE
from torch.distributions import Categorical, kl_divergence
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright._ops.linear_cross_entropy import cases, chunks


def heads(device, tokens=6, classes=50, dtype=torch.float32):
    shapes = (tokens, 8), (classes, 8), (tokens, 5), (classes, 5)
    return [(torch.randn(shape, device=device) * 0.8).to(dtype).requires_grad_() for shape in shapes]


def exact(x, weight, teacher_x, teacher_weight, beta, temperature=1.0):
    student = Categorical(logits=x.double() @ weight.double().T / temperature)
    teacher = Categorical(logits=(teacher_x.double() @ teacher_weight.double().T).detach() / temperature)
    if beta in (0, 1):
        return kl_divergence(student, teacher) if beta else kl_divergence(teacher, student)
    mixture = Categorical(beta * teacher.probs + (1 - beta) * student.probs)
    return beta * kl_divergence(teacher, mixture) + (1 - beta) * kl_divergence(student, mixture)


def assert_gradients(ours, expected, leaves, tolerance):
    for found, wanted in zip(*(torch.autograd.grad(loss, leaves) for loss in (ours, expected)), strict=True):
        assert (found.double() - wanted.double()).norm() <= tolerance * wanted.double().norm()


@settings(max_examples=10)
@given(
    mask=st.lists(st.booleans(), min_size=1, max_size=5),
    classes=st.integers(2, 70),
    beta=st.sampled_from([0.3, 0.0, 1.0]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_matches_torch_distributions(place, mask, classes, beta, reduction):
    tensors, mask = heads(place.device, len(mask), classes), torch.tensor(mask, device=place.device)
    ours = tw.linear_divergence(*tensors, beta=beta, temperature=1.5, mask=mask, reduction=reduction, chunk_size=2)
    each = exact(*tensors, beta, 1.5) * mask
    expected = {"none": each, "sum": each.sum(), "mean": each.sum() / mask.sum().clamp_min(1)}[reduction]
    torch.testing.assert_close(ours, expected.float())
    assert torch.autograd.grad(ours.sum(), tensors[2:], allow_unused=True, retain_graph=True) == (None, None)
    assert_gradients((ours + 1).square().sum(), (expected + 1).square().sum(), tensors[:2], 1e-4)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_a_class_that_neither_can_choose_and_a_mask_that_stays_on_the_device(place, beta):
    x, weight, teacher_x, teacher_weight = heads(place.device)
    bias, mask = torch.zeros(50, device=place.device), torch.arange(6, device=place.device) % 2
    bias[0] = -torch.inf
    with FlopCounterMode(display=False):  # under a dispatch mode every row is computed
        options = {"beta": beta, "mask": mask, "linear_bias": bias, "teacher_bias": bias}
        ours = tw.linear_divergence(x, weight, teacher_x, teacher_weight, **options)
    expected = exact(x, weight[1:], teacher_x, teacher_weight[1:], beta)[1::2].mean()
    torch.testing.assert_close(ours, expected.float())
    assert_gradients(ours, expected, (x, weight), 1e-5)


def test_float16_reverse_kl_from_a_teacher_that_is_sure(native):
    x, weight, teacher_x, teacher_weight = heads(native.device, dtype=torch.float16)
    tensors = x, weight, teacher_x * 16, teacher_weight * 8
    student, teacher = ((a.double() @ b.double().T).log_softmax(-1) for a, b in (tensors[:2], tensors[2:]))
    expected = (student.exp() * (student - teacher.detach())).sum(-1).mean()
    assert_gradients(tw.linear_divergence(*tensors, beta=1.0), expected, (x, weight), 1e-2)


def test_a_mean_takes_the_fewest_products_on_the_tokens_that_count(monkeypatch):
    sizes, product = [], chunks.product
    monkeypatch.setattr(chunks, "product", lambda op, a, *rest: (sizes.append(min(a.shape)), product(op, a, *rest)))
    x, weight, *teacher = heads("cpu")
    for layer, count in ((weight, 4), (weight.detach(), 3)):
        sizes.clear()
        tw.linear_divergence(x, layer, *teacher, mask=torch.arange(6) < 2).backward()
        assert sizes == [2] * count


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"teacher_input": torch.ones(5, 5)}, r"teacher_input must have shape \(6, 5\)"),
        ({"teacher_weight": torch.ones(49, 5)}, r"teacher_weight must have shape \(50, 5\)"),
        ({"teacher_bias": torch.ones(1)}, "teacher_bias must have shape"),
        ({"mask": torch.ones(6, 1)}, "mask must have shape"),
        ({"mask": [1] * 6}, "mask must be a dense tensor"),
        ({"mask": torch.ones(6, device="meta")}, "mask must be on cpu"),
        ({"beta": 1.5}, "beta"),
        ({"temperature": 0}, "temperature must be positive"),
    ],
)
def test_bad_input(change, message):
    given = dict(zip(("input", "linear_weight", "teacher_input", "teacher_weight"), heads("cpu"), strict=True))
    with pytest.raises((TypeError, ValueError), match=f"linear_divergence: {message}"):
        tw.linear_divergence(**given | change)


@pytest.mark.parametrize("where", [place for place in EVERYWHERE if place.backend == "cpu"], ids=str)
def test_our_cpu_product_keeps_the_inputs_gradient_over_many_classes_accurate(where):
    """The case table leaves this gradient out, since MKL's sum of it can pass the limit."""
    for seed in range(12):
        where.check("linear_divergence", cases._two_heads((4,), 48, 8, 4100, **cases._SCALES_AND_CAPS), seed=seed)
