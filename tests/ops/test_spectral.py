import numpy as np
import pytest
import scipy.fft
import scipy.signal
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright import spectral
from tilewright._ops.spectral.convolution import fast_length
from tilewright._testing.suite import call

NORMS = st.sampled_from([None, "backward", "ortho", "forward"])


def assert_near(result, expected, tolerance=2e-6):
    """Within `tolerance` of the largest expected value."""
    expected = torch.as_tensor(expected).cpu()
    atol = tolerance * expected.abs().max().item()
    torch.testing.assert_close(result.cpu().to(expected.dtype), expected, rtol=0, atol=atol)


def exact(x):
    return x.detach().cpu().to(torch.promote_types(x.dtype, torch.float64))


@settings(max_examples=5)
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
@given(length=st.integers(2, 70), n=st.none() | st.integers(1, 70), dim=st.sampled_from([0, -1]), norm=NORMS)
def test_ffts_match_scipy(place, name, length, n, dim, norm):
    x = torch.randn(length, length + 1, dtype=torch.float32 if name == "rfft" else torch.complex64, device=place.device)
    assert_near(getattr(spectral, name)(x, n, dim, norm), getattr(scipy.fft, name)(exact(x).numpy(), n, dim, norm))


def test_an_fft_that_needs_no_pass_is_reported_as_the_vendors(native):
    x = torch.randn(2, 100, device=native.device)
    assert tw.explain(spectral.rfft, x).backend == "vendor"
    seen = tw.explain(spectral.rfft, x.bfloat16())
    assert (seen.backend, seen.result.dtype) == (native.backend, torch.complex64)
    assert "vendor" in seen.calls[0].reason


@pytest.mark.parametrize("backend", [None, "vendor"])
def test_irfft_ignores_imaginary_dc_and_nyquist(native, backend):
    terms = torch.fft.rfft(torch.ones(8192, device=native.device))
    terms[0] += 100j
    terms[-1] += 100j
    with tw.use_backend(backend or native.backend):
        assert_near(spectral.irfft(terms), torch.ones(8192))


@settings(max_examples=4)
@pytest.mark.parametrize("kind", [1, 2, 3, 4])
@given(length=st.integers(2, 70), dim=st.sampled_from([0, -1]), norm=NORMS)
def test_dct_matches_scipy(place, kind, length, dim, norm):
    x = torch.randn(length, length + 1, device=place.device)
    for name in ("dct", "idct"):
        expected = getattr(scipy.fft, name)(exact(x).numpy(), kind, axis=dim, norm=norm)
        assert_near(getattr(spectral, name)(x, kind, dim, norm), expected)
        with tw.use_backend("reference"):
            assert_near(getattr(spectral, name)(exact(x), kind, dim, norm), expected, 1e-13)


@settings(max_examples=8)
@given(
    sizes=st.tuples(st.integers(4, 40), st.integers(0, 3), st.integers(1, 50), st.integers(41, 150)),
    center=st.booleans(),
    pad_mode=st.sampled_from(["reflect", "constant", "replicate", "circular"]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_stft_matches_pytorch(place, sizes, center, pad_mode, flags):
    (n_fft, spare, hop, length), (normalized, onesided, aligned) = sizes, flags
    x, window = torch.randn(2, length, device=place.device), torch.rand(n_fft - spare, device=place.device)
    options = (center, pad_mode, normalized, onesided, True, None if center else aligned)
    expected = torch.stft(exact(x), n_fft, hop, n_fft - spare, exact(window), *options)
    assert_near(spectral.stft(x, n_fft, hop, n_fft - spare, window, *options), expected)
    with tw.use_backend("reference"):
        assert_near(spectral.stft(exact(x), n_fft, hop, n_fft - spare, exact(window), *options), expected, 1e-13)


@settings(max_examples=8)
@pytest.mark.filterwarnings("ignore:The length of signal is shorter")
@given(
    sizes=st.tuples(st.integers(8, 40), st.integers(1, 8), st.integers(2, 9), st.none() | st.integers(1, 99)),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_istft_matches_pytorch(place, sizes, flags):
    (n_fft, hop, frames, length), (_, _, onesided) = sizes, flags
    terms = torch.randn(2, n_fft // 2 + 1 if onesided else n_fft, frames, dtype=torch.complex64, device=place.device)
    window = torch.rand(n_fft, device=place.device) + 0.5
    expected = torch.istft(exact(terms), n_fft, hop, None, exact(window), *flags, length)
    assert_near(spectral.istft(terms, n_fft, hop, None, window, *flags, length), expected)
    with tw.use_backend("reference"):
        assert_near(spectral.istft(exact(terms), n_fft, hop, None, exact(window), *flags, length), expected, 1e-13)


def test_complex_signals_round_trip_through_the_reference():
    x, window = torch.randn(2, 3, 90, dtype=torch.complex64), torch.hann_window(16)
    seen = tw.explain(spectral.stft, x, 16, window=window)
    assert (seen.backend, seen.calls[0].reason) == ("reference", "the input or the window is complex")
    assert_near(seen.result[1], torch.stft(x[1], 16, window=window))
    assert_near(spectral.istft(seen.result, 16, window=window, length=90, return_complex=True), x)


@settings(max_examples=25)
@given(samples=st.integers(1, 9000), taps=st.integers(1, 40) | st.integers(33, 5000), shared=st.booleans())
def test_convolution_matches_scipy(samples, taps, shared):
    x, w = torch.randn(2, samples), torch.randn(1 if shared else 2, taps)
    seen = tw.explain(tw.spectral_conv, x, w)
    assert seen.backend == "cpu"
    assert_near(seen.result, scipy.signal.fftconvolve(exact(x).numpy(), exact(w).numpy(), axes=1))


@pytest.mark.parametrize(("samples", "taps"), [(2000, 40), (700, 300), (1100, 900), (2048, 2048), (4000, 4000)])
def test_every_transform_size(place, samples, taps):
    x, w = torch.randn(samples, device=place.device), torch.randn(taps, device=place.device)
    assert_near(tw.spectral_conv(x, w), np.convolve(exact(x), exact(w)))


@pytest.mark.parametrize("taps", [3, 100])
def test_a_nan_stays_in_its_row(place, taps):
    x, w = torch.randn(2, 300, device=place.device), torch.randn(taps, device=place.device)
    x[0, 5] = float("nan")
    y = tw.spectral_conv(x, w)
    assert y[0, 5 : 5 + taps].isnan().all()
    assert y[1].isfinite().all()


@pytest.mark.parametrize("shapes", [((2, 60), (5,)), ((5,), (2, 60))])
def test_a_float32_filter_beside_a_16_bit_signal(place, shapes):
    def arguments(make):
        return call(make.randn(*shapes[0]), make.randn(*shapes[1], dtype=torch.float32))

    place.check("spectral_conv", arguments, torch.bfloat16)


def test_one_compilation_serves_every_length():
    def chain(x):
        spectrogram = spectral.stft(spectral.irfft(spectral.dct(x, norm="ortho")), 16)
        return tw.spectral_conv(spectral.istft(spectrogram, 16), x)

    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        chain, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for length in (50, 61, 77):
        x = torch.randn(3, length)
        assert torch.equal(compiled(x), chain(x))
    assert len(graphs) == 1


def test_fast_length_is_the_next_even_smooth_number():
    for shortest in (*range(1, 200), 4095, 4097, 1000003):
        assert fast_length(shortest) == 2 * scipy.fft.next_fast_len(-(-shortest // 2), real=True)


TERMS = torch.ones(9, 5, dtype=torch.complex64)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda x: spectral.fft(x.long()), TypeError, "fft: input must be"),
        (lambda x: spectral.fft(x, 0), ValueError, "fft: n must be"),
        (lambda x: spectral.fft(x, dim=2), IndexError, "dim must be between -2 and 1"),
        (lambda x: spectral.ifft(x, norm="unit"), ValueError, "ifft: norm must be one of"),
        (lambda x: spectral.rfft(TERMS), TypeError, "rfft: input must be.*complex64"),
        (lambda x: spectral.irfft(TERMS[:, :1]), ValueError, "irfft: n must be"),
        (lambda x: spectral.dct(x, 5), ValueError, "dct: type must be one of 1, 2, 3, 4"),
        (lambda x: spectral.idct(x[:, :1], 1), ValueError, "idct: x must have at least 2 points"),
        (lambda x: spectral.stft(x, 80), ValueError, "at least 41 samples"),
        (lambda x: spectral.stft(x, 16, 0), ValueError, "hop_length must be"),
        (lambda x: spectral.stft(x, 16, win_length=17), ValueError, "win_length must be at most"),
        (lambda x: spectral.stft(x, 16, window=x[0]), ValueError, r"window must have shape \(16,\)"),
        (lambda x: spectral.stft(x, 16, pad_mode="wrap"), ValueError, "pad_mode must be one of"),
        (lambda x: spectral.istft(x, 2, 1), TypeError, "istft: input must be a complex tensor"),
        (lambda x: spectral.istft(TERMS, 20), ValueError, "must have 11 frequencies"),
        (lambda x: spectral.istft(TERMS, 16, 17), ValueError, "hop_length must be at most"),
        (lambda x: spectral.istft(TERMS, 16, 16, window=torch.hann_window(16)), ValueError, "no weight at sample 8"),
        (lambda x: spectral.spectral_filter(TERMS, TERMS.T), ValueError, "xf and hf must broadcast"),
        (lambda x: tw.spectral_conv(x, x[:, :0]), ValueError, "w must have at least one sample"),
        (lambda x: tw.spectral_conv(x, torch.ones(3, 4)), ValueError, r"must broadcast; got \(2,\) and \(3,\)"),
        (lambda x: tw.spectral_conv(x, x.to("meta")), ValueError, "w must be on cpu"),
    ],
)
def test_bad_input(bad, error, message):
    with pytest.raises(error, match=message):
        bad(torch.randn(2, 40))


@pytest.mark.parametrize("length", [1, 64, 67, 2 * 3 * 67, 67 * 71, 4096, 15000])
def test_the_forced_fft_takes_any_length(native, length):
    x = torch.randn(2, length, dtype=torch.complex64, device=native.device)
    with tw.use_backend(native.backend):
        seen = tw.explain(spectral.fft, x)
        assert_near(spectral.irfft(spectral.rfft(x.real), length), x.real)
    assert [call.backend for call in seen.calls] == [native.backend]
    assert_near(seen.result, scipy.fft.fft(exact(x).numpy()))
