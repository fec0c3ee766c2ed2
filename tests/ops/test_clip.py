import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw


def owning(*grads):
    parameters = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad.clone()
    return parameters


@given(
    sizes=st.lists(st.integers(1, 9000), min_size=1, max_size=5),
    p=st.sampled_from([0.5, 1, 2, 3, math.inf]),
    max_norm=st.sampled_from([0.0, 0.3, 1e12]),
)
def test_matches_pytorch_in_float64(place, sizes, p, max_norm):
    grads = [torch.randn(size, device=place.device) for size in sizes]
    ours, exact = owning(*grads), owning(*(grad.double() for grad in grads))
    norm = tw.clip_grad_norm_(iter(ours), max_norm, p)
    torch.testing.assert_close(norm.double(), torch.nn.utils.clip_grad_norm_(exact, max_norm, p), rtol=1e-5, atol=0)
    torch.testing.assert_close([x.grad.double() for x in ours], [x.grad for x in exact], rtol=1e-5, atol=0)


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_non_finite_gradients_behave_as_in_pytorch(place, p, poison):
    grad = torch.ones(70, device=place.device)
    grad[33] = poison
    ours, theirs = owning(grad), owning(grad)
    with pytest.raises(RuntimeError, match="non-finite"):
        tw.clip_grad_norm_(ours, 1.0, p, error_if_nonfinite=True)
    assert ours[0].grad[0] == 1
    norms = tw.clip_grad_norm_(ours, 1.0, p), torch.nn.utils.clip_grad_norm_(theirs, 1.0, p)
    torch.testing.assert_close((norms[0], ours[0].grad), (norms[1], theirs[0].grad), equal_nan=True)


def test_nothing_is_written_when_nothing_needs_clipping(place):
    parameters = owning(torch.tensor([0.5, 1e-40], device=place.device, dtype=torch.bfloat16))
    before = parameters[0].grad.clone()  # the subnormal would not survive AVX-512's conversion
    assert tw.clip_grad_norm_(parameters, 1.0).item() == 0.5
    assert torch.equal(parameters[0].grad, before)


def test_mixed_dtypes_and_devices(native):
    grads = [
        torch.randn(9, device=native.device).half(),
        torch.randn(5),
        torch.randn(4).double(),
        torch.randn(3).cfloat(),
    ]
    parameters = [*owning(*grads), torch.nn.Parameter(torch.ones(2))]
    seen = tw.explain(tw.clip_grad_norm_, parameters, 1.0)
    exact = math.sqrt(sum(grad.abs().double().square().sum().item() for grad in grads))
    assert (seen.backend, seen.result.dtype) == ("mixed", torch.float64)
    assert seen.result.item() == pytest.approx(exact, rel=1e-6)
    torch.testing.assert_close([x.grad for x in parameters[:4]], [grad / exact for grad in grads])


def test_one_tensor_a_repeated_one_and_none(place):
    (parameter,) = owning(torch.tensor([3.0, 4.0], device=place.device))
    assert tw.clip_grad_norm_([parameter, parameter], 2.5).item() == 5
    assert tw.clip_grad_norm_(parameter, 10).item() == pytest.approx(2.5)
    assert tw.clip_grad_norm_([], 1.0).item() == 0


def test_a_pytree_keeps_its_structure(place):
    three, four = torch.tensor([3.0], device=place.device), torch.tensor(4.0, device=place.device)
    clipped, norm = tw.clip_grad_norm({"a": [three, None], "b": (four,)}, 1.0)
    assert (norm.item(), three.item()) == (5, 3)
    torch.testing.assert_close(clipped, {"a": [three / 5, None], "b": (four / 5,)})


def test_the_functional_form_is_differentiable_through_the_reference():
    grad = torch.randn(6, dtype=torch.float32, requires_grad=True)
    seen = tw.explain(tw.clip_grad_norm, grad, 0.1)
    assert seen.backend == "reference"
    expected = torch.autograd.grad((0.1 * grad / grad.norm())[0], grad)
    torch.testing.assert_close(torch.autograd.grad(seen.result[0][0], grad), expected)


def test_bad_input_changes_nothing():
    parameters = owning(torch.ones(4))
    for p in (0, -1, -math.inf, math.nan):
        with pytest.raises(ValueError, match="clip_grad_norm_: norm_type"):
            tw.clip_grad_norm_(parameters, 1.0, p)
    with pytest.raises(ValueError, match="max_norm"):
        tw.clip_grad_norm_(parameters, -1.0)
    with pytest.raises(TypeError, match="got tuple"):
        tw.clip_grad_norm_([*parameters, ("name", parameters[0])], 1.0)
    assert parameters[0].grad.eq(1).all()


def test_inductor_clips_a_view_of_a_bucket_where_it_lies():
    bucket = torch.tensor([7.0, 7.0, 3.0, 4.0])
    parameter = torch.nn.Parameter(torch.zeros(2))
    parameter.grad = bucket[2:]
    torch.compiler.reset()
    assert torch.compile(tw.clip_grad_norm_, fullgraph=True, dynamic=True)([parameter], 1.0).item() == 5
    torch.testing.assert_close(bucket, torch.tensor([7.0, 7.0, 0.6, 0.8]))


def test_memory_that_two_gradients_share_counts_twice_and_is_scaled_once(place):
    first, second = owning(*torch.full((2, 8), 1.0, device=place.device))
    second.grad = first.grad[:]
    assert tw.clip_grad_norm_([first, second], 1.0).item() == 4.0
    torch.testing.assert_close(first.grad, torch.full_like(first, 0.25))


def test_a_freed_gradient_is_refused(place):
    (parameter,) = owning(torch.ones(16, device=place.device))
    parameter.grad.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^clip_grad_norm_: each gradient must lie inside its storage"):
        tw.clip_grad_norm_(iter([parameter]), 1.0)


def test_only_the_gradients_need_their_memory(native):
    parameter = torch.nn.Parameter(torch.zeros(256, device=native.device))
    parameter.grad = torch.ones_like(parameter)
    parameter.untyped_storage().resize_(0)
    norm, clipped = tw.clip_grad_norm_([parameter], 1.0), parameter.grad
    assert norm == 16
    torch.testing.assert_close(clipped, torch.full_like(clipped, 1 / 16))
    clipped.untyped_storage().resize_(64)
    with pytest.raises(ValueError, match="each gradient must lie inside its storage"):
        tw.clip_grad_norm_([parameter], 1.0)
