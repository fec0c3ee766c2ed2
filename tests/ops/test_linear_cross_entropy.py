import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright._ops.linear_cross_entropy import chunks, token_values


def head(device, tokens=12, hidden=16, classes=50, dtype=torch.float32):
    x, weight, bias = (torch.randn(shape, device=device) for shape in ((tokens, hidden), (classes, hidden), classes))
    floats = [tensor.to(dtype).requires_grad_() for tensor in (x, weight / hidden**0.5, bias)]
    return floats, torch.randint(classes, (tokens,), device=device)


def stock(x, weight, bias, target, **options):
    return F.cross_entropy(F.linear(x.double(), weight.double(), bias.double()), target, **options)


def relative_errors(ours, exact, leaves):
    pairs = zip(torch.autograd.grad(ours, leaves), torch.autograd.grad(exact, leaves), strict=True)
    return [((a.double() - b.double()).norm() / b.double().norm()).item() for a, b in pairs]


@given(
    tokens=st.integers(1, 12),
    classes=st.integers(2, 70),
    chunk_size=st.integers(2, 20),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_matches_pytorch_for_any_chunking(place, tokens, classes, chunk_size, reduction):
    (x, weight, bias), target = head(place.device, tokens, 8, classes)
    ours = tw.linear_cross_entropy(x, weight, target, linear_bias=bias, reduction=reduction, chunk_size=chunk_size)
    exact = stock(x, weight, bias, target, reduction=reduction)
    torch.testing.assert_close(ours, exact.float())
    assert max(relative_errors(ours.square().sum(), exact.square().sum(), (x, weight, bias))) < 2e-5


def test_logprobs_and_entropy_match_torch_distributions(place):
    (x, weight, bias), target = head(place.device)
    logprobs, entropy = tw.linear_logprobs(x, weight, target, linear_bias=bias, temperature=0.6, return_entropy=True)
    policy = torch.distributions.Categorical(logits=F.linear(x.double(), weight.double(), bias.double()) / 0.6)
    torch.testing.assert_close((logprobs, entropy), (policy.log_prob(target).float(), policy.entropy().float()))
    assert max(relative_errors(entropy.sum(), policy.entropy().sum(), (x, weight, bias))) < 1e-5


def test_autocast_gives_float32_gradients(native):
    (x, weight, bias), target = head(native.device)
    with torch.autocast(native.device, torch.bfloat16):
        loss = tw.linear_cross_entropy(x, weight, target, linear_bias=bias)
    assert loss.dtype == torch.float32
    assert all(
        1e-5 < error < 2e-2 for error in relative_errors(loss, stock(x, weight, bias, target), (x, weight, bias))
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_gradients_do_not_underflow(native, reduction):
    tokens = 4096 if native.device == "cuda" else 96
    (x, weight, bias), target = head(native.device, tokens, 16, 128256, torch.float16)
    scale = 16.0 * tokens  # 65,536 for 4,096 tokens
    ours = tw.linear_cross_entropy(x, weight, target, linear_bias=bias, reduction=reduction).mean() * scale
    found, exact = (
        torch.autograd.grad(loss, weight)[0].double() for loss in (ours, stock(x, weight, bias, target) * scale)
    )
    # The rows of classes that are never a target hold nothing but tiny probabilities.
    rare = torch.ones(128256, dtype=torch.bool, device=native.device).index_fill_(0, target, False)
    assert (found - exact)[rare].norm() < 2e-3 * exact[rare].norm()


def test_the_weight_gradient_accumulates_in_float32(native):
    (x, weight, bias), target = head(native.device, 1, dtype=torch.bfloat16)
    x, target = x.detach().expand(600, -1), target.expand(600)
    ours = tw.linear_cross_entropy(x, weight, target, linear_bias=bias, chunk_size=1)
    assert max(relative_errors(ours, stock(x, weight, bias, target), (weight, bias))) < 1e-2


@pytest.mark.parametrize("retained", [False, True])
def test_only_the_last_backward_scales_the_sums_in_place(retained):
    (x, weight, bias), target = head("cpu")
    loss = tw.linear_cross_entropy(x, weight, target, linear_bias=bias)
    sums = loss.grad_fn.saved_tensors[2].data_ptr()
    (3 * loss).backward(retain_graph=retained)
    assert (weight.grad.data_ptr() == sums) != retained
    torch.testing.assert_close(weight.grad, torch.autograd.grad(3 * stock(x, weight, bias, target), weight)[0])


def test_no_products_for_gradients_that_nobody_wants(monkeypatch):
    products, product = [], chunks.product
    monkeypatch.setattr(chunks, "product", lambda *args, **kwargs: products.append(product(*args, **kwargs)))
    (x, weight, _), target = head("cpu")

    def count(x, weight):
        products.clear()
        tw.linear_cross_entropy(x, weight, target)
        return len(products)

    assert (count(x, weight), count(x, weight.detach()), torch.no_grad()(count)(x, weight)) == (3, 2, 1)


@pytest.mark.gpu
def test_tf32_flag_changes_nothing():
    (x, weight, bias), target = head("cuda", 256, 256, 512)
    torch.set_float32_matmul_precision("high")
    try:
        ours = tw.linear_cross_entropy(x, weight, target, linear_bias=bias)
        assert max(relative_errors(ours, stock(x, weight, bias, target), (x, weight))) < 5e-6
    finally:
        torch.set_float32_matmul_precision("highest")


def test_bad_input():
    (x, weight, bias), target = head("cpu")
    with pytest.raises(ValueError, match=r"linear_weight must have shape .*16\); got \(16, 50\)"):
        tw.linear_cross_entropy(x, weight.T, target)
    with pytest.raises(ValueError, match="linear_bias must have shape"):
        tw.linear_cross_entropy(x, weight, target, linear_bias=bias[1:])
    with pytest.raises(ValueError, match="chunk_size"):
        tw.linear_cross_entropy(x, weight, target, chunk_size=0)
    with pytest.raises(IndexError, match=r"linear_logprobs: target .*got -1"):
        tw.linear_logprobs(x, weight, target * 0 - 1)
    with pytest.raises(ValueError, match="temperature must be positive"):
        tw.linear_logprobs(x, weight, target, temperature=0.0)


def test_a_sum_over_no_token_divided_by_zero_has_zero_gradients(place):
    leaves, target = head(place.device)
    loss = tw.linear_cross_entropy(*leaves[:2], target.fill_(-100), linear_bias=leaves[2], reduction="sum")
    assert not any(grad.any() for grad in torch.autograd.grad(loss / 0, leaves))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("cause", ["bias", "weight", "counts"])
def test_float16_gradients_that_are_large_do_not_overflow(place, cause, reduction):
    (x, weight, bias), target = head(place.device, dtype=torch.float16)
    with torch.no_grad():
        if cause == "bias":
            bias[3] = 40
        elif cause == "weight":
            weight *= 30
        else:
            target = 200 * F.one_hot(target, 50).float()
    options = {"linear_bias": bias, "z_loss": float(cause != "counts"), "reduction": reduction}
    ours = tw.linear_cross_entropy(x, weight, target, **options).mean()
    with tw.use_backend("reference"):
        exact = tw.linear_cross_entropy(x.double(), weight.double(), target, **options).mean()
    assert all(error < 3e-2 for error in relative_errors(ours, exact, (x, weight, bias)))


@settings(max_examples=8)
@given(counts=st.lists(st.booleans(), min_size=1, max_size=6), frozen=st.booleans(), each=st.booleans())
def test_the_products_skip_ignored_tokens(place, counts, frozen, each):
    (x, weight, bias), target = head(place.device, len(counts))
    counts, leaves = torch.tensor(counts, device=place.device), [x] if frozen else [x, weight, bias]
    weight, bias, target = weight.requires_grad_(not frozen), bias.requires_grad_(not frozen), target.where(counts, -7)
    spoiled = x.where(counts[:, None], torch.nan)  # a product over such a row would spoil the weight's gradient
    if each:
        ours = -tw.linear_logprobs(spoiled, weight, target, linear_bias=bias, ignore_index=-7)
    else:
        ours = tw.linear_cross_entropy(spoiled, weight, target, linear_bias=bias, ignore_index=-7, reduction="sum")
    exact = stock(x, weight, bias, target, ignore_index=-7, reduction="none" if each else "sum").float()
    found, expected = ((loss, *torch.autograd.grad(loss.square().sum(), leaves)) for loss in (ours, exact))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_frozen_head_takes_two_products_and_keeps_the_bits(native, monkeypatch):
    (x, weight, _), target = head(native.device, 6, 16, 20000, torch.bfloat16)
    with torch.no_grad():
        expected = tw.linear_logprobs(x, weight, target)
    products, product = [], chunks.product
    monkeypatch.setattr(chunks, "product", lambda *args: products.append(product(*args)))
    logprobs, _ = tw.linear_logprobs(x, weight.detach(), target, return_entropy=True)
    logprobs.sum().backward()
    assert len(products) == 2
    assert torch.equal(logprobs, expected)


def test_a_frozen_heads_entropy_has_its_gradient(place):
    (x, weight, _), target = head(place.device)
    logprobs, entropy = tw.linear_logprobs(x, weight.detach(), target, return_entropy=True)
    policy = torch.distributions.Categorical(logits=F.linear(x.double(), weight.double()))
    assert (
        max(relative_errors((logprobs * entropy).sum(), (policy.log_prob(target) * policy.entropy()).sum(), (x,)))
        < 1e-5
    )


@pytest.mark.parametrize(("classes", "summed"), [(77, True), (4500, False)])
def test_metrics_for_trainers(place, classes, summed):
    (x, weight, _), target = head(place.device, 4, 16, classes)
    with torch.no_grad():
        x[1], weight[2] = x[0], x[0]
        weight[-1] = weight[2]  # a tie, which the first class wins
        target[:3] = torch.tensor([2, classes - 1, (x[2] @ weight.T).argmax()])
    found = token_values((x, weight, None), target, 2.0, None, entropy=True, metrics=True, summed=summed)
    z = F.linear(x.double(), weight.double()) / 2
    p = z.softmax(-1)
    expected = torch.stack((p.square().sum(-1).log(), z.mean(-1), z.new_tensor([1, 0, 1, 0])), 1)
    torch.testing.assert_close((found.metrics, found.entropy), (expected.float(), -(p * p.log()).sum(-1).float()))
