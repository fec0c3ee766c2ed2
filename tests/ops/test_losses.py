import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import jensenshannon

import tilewright as tw
from tilewright import losses
from tilewright._testing.suite import Inputs, call
from tilewright._tools import catalog

INF, NAN = math.inf, math.nan
REDUCTIONS = st.sampled_from(["mean", "sum", "none"])


def leaf(values, place):
    return torch.tensor(values, dtype=torch.float32, device=place.device, requires_grad=True)


def value_and_gradient(loss, x, *args, **options):
    values = loss(x, *args, **options, reduction="none")
    return values.detach().cpu().double(), torch.autograd.grad(values.sum(), x)[0].cpu().double()


def assert_close(result, expected, rtol=1e-5, atol=0.0):
    expected = torch.as_tensor(expected, dtype=torch.float64).cpu()
    torch.testing.assert_close(result.detach().cpu().double(), expected, rtol=rtol, atol=atol, equal_nan=True)


@settings(max_examples=10)
@given(count=st.integers(0, 9000), skip=st.integers(0, 1), reduction=REDUCTIONS)
def test_pointwise_at_any_length_and_offset(place, count, skip, reduction):
    place.check(
        "huber_loss", lambda make: call(make.randn(count + skip)[skip:], make.randn(count), reduction=reduction)
    )


@settings(max_examples=10)
@given(rows=st.integers(0, 300), width=st.integers(33, 64), reduction=REDUCTIONS)
def test_rows_at_any_shape(place, rows, width, reduction):
    place.check(
        "focal_loss", lambda make: call(make.randn(rows, width), make.randint(width, rows), reduction=reduction)
    )


def test_rows_match_pytorch_and_scipy(place):
    with torch.device(place.device):
        x, y, z = torch.randn(3, 6, 40)
        signs, classes = torch.tensor([1, -1, 0, 1, -1, -1]), torch.randint(40, (6,))
    p, q, none = x.softmax(-1), y.softmax(-1), {"reduction": "none"}
    wide_x, wide_y, wide_z, wide_p, wide_q = (tensor.cpu().double() for tensor in (x, y, z, p, q))
    pairs = [
        (losses.kl_divergence(p.log(), q, **none), stats.entropy(wide_p, wide_q, axis=1)),
        (losses.js_divergence(p, q, **none), jensenshannon(wide_p, wide_q, axis=1) ** 2),
        (losses.wasserstein_distance(x, y, **none), list(map(stats.wasserstein_distance, wide_x, wide_y))),
        (losses.triplet_loss(x, y, z, **none), F.triplet_margin_loss(wide_x, wide_y, wide_z, eps=0, **none)),
        (losses.focal_loss(x, classes, 0, **none), F.cross_entropy(wide_x, classes.cpu(), **none)),
        (
            losses.cosine_embedding_loss(x, y, signs, -0.1, **none),
            F.cosine_embedding_loss(wide_x, wide_y, signs.cpu(), -0.1, **none),
        ),
    ]
    for result, expected in pairs:
        assert_close(result, expected, atol=2e-6)


def test_values_worked_out_on_paper(place):
    with torch.device(place.device):
        x, origin = torch.tensor([[3.0, 4.0], [3.0, 4.0]]), torch.zeros(2, 2)
        assert_close(losses.contrastive_loss(x, origin, torch.tensor([1, 0]), 7, "none"), [25, 4])
        assert_close(losses.implicit_score_matching_loss(x, torch.tensor([1.0, -2.0]), "none"), [13.5, 10.5])
        assert_close(
            losses.denoising_score_matching_loss(x, origin, x, x.new_tensor([[1], [0.5]]), "none"), [50, 312.5]
        )
        assert_close(losses.z_loss(torch.zeros(4, 1000)), math.log(1000) ** 2)
        routed = torch.tensor([[0.9, 0.1], [0.5, 0.5], [0.4, 0.6], [0.8, 0.2]])
        assert_close(losses.load_balance_loss(routed), 2 * (0.75 * 0.65 + 0.25 * 0.35))
        views = torch.tensor([[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]])
        near = math.log1p(math.exp(-2))
        assert_close(losses.nt_xent_loss(views, torch.tensor([7, 7, 3]), 0.5, "none"), [near, near, 0])
        assert_close(losses.info_nce_loss(views[:1], views[:1], views[None, 2:], 0.5), near)


def test_log_cosh_keeps_its_relative_accuracy(place):
    errors = leaf([1e-12, -1e-4, 0.3, 0.999, -1.001, 8.0, 1e4, -1e30], place)
    wide = errors.detach().cpu().double()
    expected = torch.where(wide.abs() < 100, (2 * (wide / 2).sinh() ** 2).log1p(), wide.abs() - math.log(2))
    values, gradient = value_and_gradient(losses.log_cosh_loss, errors, torch.zeros_like(errors))
    assert_close(values, expected, rtol=1e-6)
    assert_close(gradient, wide.tanh(), rtol=1e-6)


def test_bce_at_extreme_logits(place):
    logits, targets = leaf([40, -40, 1e30, 1e30, INF, -INF, 0], place), leaf([1, 0, 1, 0, 1, 0, 1], place)
    values, gradient = value_and_gradient(losses.binary_cross_entropy_loss, logits, targets)
    tiny = math.exp(-40)
    assert_close(values, [tiny, tiny, 0, 1e30, 0, 0, math.log(2)])
    assert_close(gradient, [-tiny, tiny, 0, 1, 0, 0, -0.5])


@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_focal_loss_of_a_confident_answer(place, gamma):
    logits = leaf([[20, 0, -INF], [1e4, 0, 0], [0, -INF, -INF], [0, 1e4, 0]], place)
    values, gradient = value_and_gradient(losses.focal_loss, logits, torch.zeros(4, device=place.device).long(), gamma)
    small = math.exp(-20 * (1 + gamma))
    assert_close(values, [small, 0, 0, 1e4])
    assert_close(gradient, [[-(1 + gamma) * small, (1 + gamma) * small, 0], [0, 0, 0], [0, 0, 0], [-1, 1, 0]])


def test_a_wide_row_may_start_with_nothing_but_masked_logits(place):
    def arguments(make):
        logits = make.noise(2, 9001) + 1000
        logits[:, :5000] = -INF
        return call(make.tensor(logits))

    place.check("z_loss", arguments)


def test_probabilities_of_zero(place):
    values, gradient = value_and_gradient(losses.kl_divergence, leaf([[0, -INF]], place), leaf([[0, 1]], place))
    assert_close(values, [-math.log(1e-12)])
    assert_close(gradient, [[1 - math.log(1e-12), 0]])
    values, gradient = value_and_gradient(losses.js_divergence, leaf([[1, 0, 0]], place), leaf([[0, 1, 0]], place))
    assert_close(values, [math.log(2)])
    assert_close(gradient, [[math.log(2) / 2, 0, 0]])


def test_coincident_points_have_a_zero_gradient(place):
    x, unlike = leaf([[1, 2]], place), torch.zeros(1, device=place.device)
    for loss, others in [(losses.contrastive_loss, (x.detach(), unlike)), (losses.triplet_loss, (x.detach(),) * 2)]:
        values, gradient = value_and_gradient(loss, x, *others)
        assert_close(values, [1])
        assert_close(gradient, [[0, 0]])


def test_float16_is_summed_and_scaled_in_float32(place):
    pred = torch.full((70000,), 60000.0, dtype=torch.float16, device=place.device, requires_grad=True)
    loss = losses.mse_loss(pred, -pred.detach())
    assert_close(loss, 120000.0**2)
    assert_close(torch.autograd.grad(loss, pred)[0].unique(), [240000 / 70000], rtol=1e-3)


def test_channels_last_stays(place):
    pred = torch.randn(2, 3, 4, 5, device=place.device).to(memory_format=torch.channels_last).requires_grad_()
    (gradient,) = torch.autograd.grad(losses.mse_loss(pred, torch.zeros_like(pred), "sum"), pred)
    assert gradient.stride() == pred.stride()
    assert torch.equal(gradient, 2 * pred)


def test_seq2seq_ignores_whatever_is_masked(place):
    logits = leaf([[0, 0], [NAN, INF], [0, 0]], place)
    targets, mask = torch.tensor([[1, 99, 0], [1, 0, 3]], device=place.device)
    loss = losses.seq2seq_loss(logits, targets, mask)
    assert_close(loss, math.log(2))
    assert_close(torch.autograd.grad(loss, logits)[0], [[1 / 8, -1 / 8], [0, 0], [-3 / 8, 3 / 8]])
    assert losses.seq2seq_loss(logits, targets, mask * 0) == 0


def test_smooth_l1_with_no_smoothing_is_mae(place):
    values, gradient = value_and_gradient(losses.smooth_l1_loss, leaf([-2, 0, 0.5], place), leaf([0, 0, 0], place), 0)
    assert_close(values, [2, 0, 0.5])
    assert_close(gradient, [-1, 0, 1])


def test_nothing_to_contrast(place):
    x = leaf([[1, 2]], place)
    for values, gradient in (
        value_and_gradient(losses.nt_xent_loss, x, torch.zeros(1, device=place.device).long()),
        value_and_gradient(losses.info_nce_loss, x, x, x.new_zeros(1, 0, 2)),
    ):
        assert_close(values, [0], atol=1e-6)
        assert_close(gradient, [[0, 0]], atol=1e-5)


def sample_call(name, device, **options):
    subjects = catalog.subjects()
    case = (subjects.get(name) or subjects[f"losses.{name}"]).suite.cases[0]
    args, kwargs = case.arguments(Inputs(torch.float32, device, **options))
    kwargs.pop("reduction", None)
    return getattr(losses, name), args, kwargs


@pytest.mark.parametrize("name", losses.__all__)
def test_reductions_agree(native, name):
    loss, args, kwargs = sample_call(name, native.device)
    seen = tw.explain(loss, *args, **kwargs, reduction="none")
    assert {made.backend for made in seen.calls} <= {native.backend, "vendor"}
    values = seen.result.double()
    divisor = (
        args[2].sum() if name == "seq2seq_loss" else values.numel() * args[3] if name == "ctc_loss" else values.numel()
    )
    for reduction, expected in [("sum", values.sum()), ("mean", (values / divisor).sum())]:
        reduced = loss(*args, **kwargs, reduction=reduction)
        assert reduced.dtype == torch.float32
        assert_close(reduced, expected.detach())
        first = args[0]
        (gradient,), (exact,) = (
            torch.autograd.grad(reduced, first),
            torch.autograd.grad(expected, first, retain_graph=True),
        )
        assert_close(gradient, exact, atol=1e-5 * exact.abs().max().item())


@pytest.mark.parametrize("name", losses.__all__)
def test_a_nan_is_never_swallowed(place, name):
    loss, args, kwargs = sample_call(name, place.device, grad=False)
    args[0][..., 0] = NAN
    assert loss(*args, **kwargs).isnan()


@pytest.mark.parametrize("name", losses.__all__)
def test_errors_name_the_function_that_was_called(name):
    loss, args, kwargs = sample_call(name, "cpu")
    with pytest.raises(ValueError, match=f"^{name}: reduction must be one of"):
        loss(*args, **kwargs, reduction="batchmean")
    with pytest.raises(TypeError, match=f"^{name}: .* got a torch.int64 tensor"):
        loss(args[0].long(), *args[1:], **kwargs)
    if len(args) > 1:
        with pytest.raises(ValueError, match=f"^{name}: .* got"):
            loss(args[0], args[1].new_zeros(11, 11, 11), *args[2:], **kwargs)


X, INDICES = torch.ones(3, 4), torch.zeros(3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: losses.huber_loss(X, X, 0), "delta must be positive"),
        (lambda: losses.smooth_l1_loss(X, X, -1), "beta must be between"),
        (lambda: losses.focal_loss(X, INDICES, -1), "gamma must be between"),
        (lambda: losses.focal_loss(X, INDICES, alpha=torch.ones(3)), r"alpha must have shape \(4,\)"),
        (lambda: losses.label_smoothed_cross_entropy(X, INDICES, 1.5), "smoothing must be between"),
        (lambda: losses.nt_xent_loss(X, INDICES, 0), "temperature must be positive"),
        (lambda: losses.denoising_score_matching_loss(X, X, X, X), "sigma must match the leading axes"),
        (lambda: losses.cosine_embedding_loss(X, X, INDICES[:, None]), r"target must have shape \(3,\)"),
        (lambda: losses.mse_loss(X, X.to("meta")), "target must be on cpu"),
    ],
)
def test_bad_options(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_a_column_against_a_row_warns():
    with pytest.warns(UserWarning, match=r"mse_loss: shapes \(3, 1\) and \(3,\) broadcast to \(3, 3\)"):
        assert losses.mse_loss(torch.ones(3, 1), torch.zeros(3), "sum") == 9


@pytest.mark.parametrize("bad", [-1, 4, 2**32])
@pytest.mark.parametrize("loss", [losses.focal_loss, losses.load_balance_loss])
def test_an_index_out_of_range(place, loss, bad, monkeypatch):
    x, indices = X.to(place.device), torch.tensor([0, bad, 3], device=place.device)
    if place.device != "cpu":
        assert loss(x, indices).isnan()
        monkeypatch.setenv("TILEWRIGHT_DEBUG", "1")
    with pytest.raises(IndexError, match=f"{loss.__name__}: .* between 0 and 3; got {bad}"):
        loss(x, indices)


def test_sums_do_not_depend_on_the_thread_count(two_threads):
    x, y = torch.randn(2, 7, 30001)

    def results():
        return [
            losses.mse_loss(x, y),
            losses.z_loss(x),
            losses.wasserstein_distance(x, y),
            losses.load_balance_loss(x.T),
        ]

    expected = results()
    torch.set_num_threads(1)
    assert results() == expected


def test_autocast_changes_nothing(native):
    for name in ("nt_xent_loss", "info_nce_loss", "binary_cross_entropy_loss"):
        loss, args, kwargs = sample_call(name, native.device)
        with torch.autocast(native.device, torch.bfloat16):
            result = loss(*args, **kwargs)
        assert torch.equal(result, loss(*args, **kwargs))


def test_composed_losses_compile_whole():
    def total(x, y, targets):
        classes = losses.seq2seq_loss(x, targets, targets > 0) + losses.label_smoothed_cross_entropy(x, targets)
        return classes + losses.wasserstein_distance(x, y) + losses.smooth_l1_loss(x, y[0], 0.5)

    arguments = torch.randn(5, 8), torch.randn(5, 8), torch.arange(5)
    compiled = torch.compile(total, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compiled(*arguments), total(*arguments))


@pytest.mark.gpu
def test_bfloat16_nt_xent_compiles_whole():
    x = torch.randn(48, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    labels = torch.arange(48, device="cuda") // 2
    compiled = torch.compile(losses.nt_xent_loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(loss(x, labels), x) for loss in (compiled, losses.nt_xent_loss)))


@pytest.mark.gpu
@pytest.mark.huge
def test_past_2_to_the_31_elements():
    x = torch.zeros(2**19 + 1, 4096, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 64
    x.requires_grad_()
    assert_close(losses.vlb_loss(x, "sum"), 64)
    values = losses.z_loss(x, "none")
    assert_close(values[-2:], [math.log(4096) ** 2, 64**2])
    assert torch.autograd.grad(values.sum(), x)[0][-1, -1] == 128


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("focal_loss", [[INF, 0.0, 1.0]], [0]),
        ("focal_loss", [[-INF, 0.0, 1.0]], [0]),
        ("kl_divergence", [[-200.0, 0.0]], [[NAN, 1.0]]),
        ("kl_divergence", [[-INF, 0.0]], [[INF, 1.0]]),
        ("js_divergence", [[INF, 0.5]], [[0.5, 0.5]]),
    ],
)
def test_an_overflow_shows_in_the_loss_and_its_gradient(place, name, first, second):
    x = leaf(first, place)
    loss = getattr(losses, name)(x, torch.tensor(second, device=place.device))
    assert not loss.isfinite()
    assert not torch.autograd.grad(loss, x)[0].isfinite().all()
