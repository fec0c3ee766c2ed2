import copy
import functools

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw

NORMS = [
    ("RMSNorm", (24,), {}),
    ("RMSNorm", ((5, 24),), {"eps": 0.1}),
    ("RMSNorm", (24,), {"elementwise_affine": False}),
    ("LayerNorm", (24,), {}),
    ("LayerNorm", ((6, 5, 24), 0.1), {"bias": False}),
    ("LayerNorm", (24,), {"elementwise_affine": False}),
    ("GroupNorm", (2, 6), {}),
    ("GroupNorm", (3, 6, 0.1, False), {}),
]
ONE_OF_EACH = [NORMS[0], NORMS[3], NORMS[6]]


def pair(name, args, kwargs, device="cpu"):
    """A stock module with random parameters, and ours loaded from it."""
    stock, ours = (getattr(library, name)(*args, **kwargs, device=device) for library in (torch.nn, tw.nn))
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(stock.state_dict())
    return stock, ours


def with_gradients(module, x, *others):
    y = module(x, *others)
    noise = torch.linspace(-1, 1, y.numel(), device=y.device).view(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, [x, *module.parameters()], noise)


@pytest.mark.parametrize("norm", NORMS, ids=str)
def test_norms_match_the_stock_modules(native, norm):
    stock, ours = pair(*norm, native.device)
    x = torch.randn(2, 6, 5, 24, device=native.device, requires_grad=True)
    seen = tw.explain(with_gradients, ours, x)
    assert seen.backend == native.backend
    assert isinstance(ours, type(stock))
    torch.testing.assert_close(seen.result, with_gradients(stock, x), rtol=1e-4, atol=1e-4)
    assert torch.equal(type(ours).forward(stock, x), seen.result[0])


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("norm", ONE_OF_EACH, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norms_return_the_stock_dtype_under_autocast(native, norm, dtype):
    stock, ours = pair(*norm, native.device)
    x = torch.randn(2, 6, 5, 24, device=native.device).to(dtype).requires_grad_()
    with torch.autocast(native.device, torch.bfloat16):
        results, expected = with_gradients(ours, x), with_gradients(stock, x)
    assert [result.dtype for result in results] == [tensor.dtype for tensor in expected]
    torch.testing.assert_close(results[:2], expected[:2], rtol=2e-2, atol=2e-2)


def test_rms_norm_keeps_the_stock_default_eps():
    stock, ours = pair(*NORMS[0])
    x = torch.randn(3, 24) * 1e-4
    torch.testing.assert_close(ours(x), stock(x))


def test_group_norm_without_a_bias_and_with_silu():
    module = tw.nn.GroupNorm(2, 6, bias=False, activation="silu")
    module.reset_parameters()
    x = torch.randn(2, 6, 9)
    assert list(module.state_dict()) == ["weight"]
    assert "silu" in repr(module)
    torch.testing.assert_close(copy.deepcopy(module)(x), F.silu(F.group_norm(x, 2)))


@pytest.mark.parametrize("dim", [-1, 1, 0])
def test_swiglu(dim):
    x = torch.randn(4, 6, 10)
    gate, up = x.chunk(2, dim)
    torch.testing.assert_close(tw.nn.SwiGLU(dim)(x), F.silu(gate) * up)
    torch.testing.assert_close(tw.nn.SwiGLU(dim)(gate, up), F.silu(gate) * up)


@pytest.mark.parametrize("out_features", [(), (3, 2)])
@pytest.mark.parametrize("options", [{}, {"reduction": "none", "ignore_index": 1, "label_smoothing": 0.1}], ids=str)
def test_linear_cross_entropy_loss(out_features, options):
    options = options | {"weight": torch.rand(7) + 0.5}
    module = tw.nn.LinearCrossEntropyLoss(16, 7, out_features=out_features, bias=True, **options)
    x, target = torch.randn(9, 16, requires_grad=True), torch.randint(7, (9, *out_features))

    def plain(x, target):
        return F.cross_entropy(module.linear(x).view(9, 7, *out_features), target, **options)

    plain.parameters = module.parameters
    torch.testing.assert_close(with_gradients(module, x, target), with_gradients(plain, x, target))
    assert sorted(module.state_dict()) == ["linear.bias", "linear.weight", "weight"]
    if hasattr(torch.nn, "LinearCrossEntropyLoss"):
        stock = torch.nn.LinearCrossEntropyLoss(16, 7, out_features=out_features, bias=True, **options)
        stock.load_state_dict(module.state_dict())
        torch.testing.assert_close(module(x, target), stock(x, target))


def test_modules_compile_whole(native):
    torch.compiler.reset()
    layers = [tw.nn.GroupNorm(2, 6), tw.nn.LayerNorm((5, 24)), tw.nn.RMSNorm(24), tw.nn.SwiGLU(1)]
    model = torch.nn.Sequential(*layers).to(native.device)
    x = torch.randn(2, 6, 5, 24, device=native.device).bfloat16()
    with torch.no_grad(), torch.autocast(native.device, torch.bfloat16):
        assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda: tw.nn.LayerNorm((2, 6))(torch.ones(3, 4)), ValueError, r"must end in the axes \(2, 6\); got"),
        (lambda: tw.nn.RMSNorm(4, elementwise_affine=False)(torch.ones(5)), ValueError, "RMSNorm: input must end"),
        (lambda: tw.nn.LayerNorm(4)([1.0]), TypeError, "LayerNorm: input must be"),
        (functools.partial(tw.nn.GroupNorm, 4, 6), ValueError, "divisible"),
        (functools.partial(tw.nn.GroupNorm, 0, 6), ValueError, "num_groups"),
        (functools.partial(tw.nn.GroupNorm, 2, 6, activation="relu"), ValueError, "activation must be one of"),
        (lambda: tw.nn.SwiGLU(0)(torch.ones(3, 4)), ValueError, "even size on axis 0"),
        (functools.partial(tw.nn.LinearCrossEntropyLoss, 4, 5, weight=torch.ones(4)), ValueError, "weight must have"),
        (functools.partial(tw.nn.LinearCrossEntropyLoss, 4, 5, label_smoothing=2), ValueError, "label_smoothing"),
    ],
)
def test_bad_input(bad, error, message):
    with pytest.raises(error, match=message):
        bad()
