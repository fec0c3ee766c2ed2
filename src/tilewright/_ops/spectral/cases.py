"""Sample inputs and benchmarks for the spectral ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.spectral import reference
from tilewright._testing.suite import BFLOAT16, FLOAT16, FLOAT32, Arguments, Benchmark, Case, Inputs, Suite, call

Maker = Callable[[Inputs], Arguments]


def _complex(make: Inputs, *shape: int) -> Tensor:
    return torch.view_as_complex(make.randn(*shape, 2))


def _real_input(*shape: int, **options: Any) -> Maker:
    return lambda make: call(make.randn(*shape), **options)


def _complex_input(*shape: int, **options: Any) -> Maker:
    return lambda make: call(_complex(make, *shape), **options)


def _hann(make: Inputs, size: int, learned: bool) -> Tensor:
    return make.tensor(torch.hann_window(size), dtype=torch.float32, grad=learned)


def _stft(*shape: int, n_fft: int, win_length: int = 0, learned: bool = False, **options: Any) -> Maker:
    size = win_length or n_fft
    return lambda make: call(make.randn(*shape), n_fft, win_length=size, window=_hann(make, size, learned), **options)


def _istft(rows: int, frames: int, n_fft: int, learned: bool = False, **options: Any) -> Maker:
    return lambda make: call(
        _complex(make, rows, frames, n_fft // 2 + 1).mT, n_fft, window=_hann(make, n_fft, learned), **options
    )


def _two(make_one: Callable[..., Tensor], first: tuple[int, ...], second: tuple[int, ...]) -> Maker:
    return lambda make: call(make_one(make, *first), make_one(make, *second))


def _conv(signal: tuple[int, ...], taps: tuple[int, ...]) -> Maker:
    return _two(Inputs.randn, signal, taps)


def _eager_stft(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if x.ndim > 2 or not x.numel():
        return reference.stft(x, *args, **kwargs)
    kwargs["return_complex"] = True
    return torch.stft(x.float(), *args, **kwargs)


def _conv_row(device: Any, rows: int, length: int, taps: int, backward: bool = False) -> Benchmark:
    size = 4 * rows * (2 * length + taps - 1) + 4 * rows * (3 * length + taps - 1) * backward
    name = f"{rows}x{length}" + f", {taps} taps" * (taps != length) + " +bwd" * backward
    arguments = _conv((rows, length), (taps,))
    return Benchmark(name, device, arguments, size, backward=backward, dtype=torch.float32, without=("compile",))


def _complex_suite() -> Suite:
    return Suite(
        [
            Case("padded", _complex_input(3, 37, n=64), FLOAT32),
            Case("16-bit", _real_input(3, 100, norm="ortho"), BFLOAT16),
            Case("first axis", _complex_input(15, 3, n=9, dim=0, norm="forward"), FLOAT32),
            Case("empty batch", _complex_input(0, 8), FLOAT32),
            Case("over 2 GiB", _real_input(600000, 4000, n=4096), BFLOAT16, "huge"),
        ]
    )


def _cosine_suite() -> Suite:
    return Suite(
        [
            Case("type 2", _real_input(3, 50), FLOAT32 + BFLOAT16),
            Case("type 3, odd", _real_input(37, 3, type=3, dim=0, norm="ortho"), FLOAT32),
            Case("type 1", _real_input(3, 20, type=1, norm="ortho"), FLOAT32),
            Case("type 4", _real_input(3, 21, type=4, norm="forward"), FLOAT32),
            Case("one point", _real_input(3, 1), FLOAT32),
            Case("empty batch", _real_input(0, 8), FLOAT32),
            Case("long", _real_input(2, 10001), FLOAT32, "large"),
            Case("over 2 GiB", _real_input(600000, 4096), BFLOAT16, "huge"),
        ]
    )


SUITES = {
    "fft": _complex_suite(),
    "ifft": _complex_suite(),
    "rfft": Suite(
        [
            Case("padded", _real_input(3, 37, n=64), FLOAT32 + FLOAT16),
            Case("cut", lambda make: call(make.randn(3, 41)[:, 1:], 33, norm="ortho"), BFLOAT16),
            Case("no samples", _real_input(3, 0, n=4), FLOAT32),
            Case("over 2 GiB", _real_input(600000, 4000, n=4096), BFLOAT16, "huge"),
        ]
    ),
    "irfft": Suite(
        [
            Case("even", _complex_input(3, 33), FLOAT32),
            Case("odd, padded", _complex_input(10, 3, n=31, dim=0, norm="ortho"), FLOAT32),
            Case("16-bit", _real_input(3, 20, n=16), BFLOAT16),
            Case("over 2 GiB", _complex_input(600000, 2049), FLOAT32, "huge"),
        ]
    ),
    "dct": _cosine_suite(),
    "idct": _cosine_suite(),
    "stft": Suite(
        [
            Case("hann", _stft(2, 200, n_fft=32), FLOAT32 + BFLOAT16),
            Case("learned window", _stft(130, n_fft=25, win_length=20, hop_length=7, learned=True), FLOAT32),
            Case("two-sided", _stft(2, 2, 99, n_fft=16, hop_length=19, center=False, onesided=False), FLOAT32),
            Case("empty batch", _stft(0, 99, n_fft=16), FLOAT32),
            Case("speech", _stft(3, 48000, n_fft=400, hop_length=160, normalized=True), FLOAT32, "large"),
            Case("over 2 GiB", _stft(1300, 480000, n_fft=1024), FLOAT32, "huge"),
        ],
        [Benchmark("64x480000", "cuda", _stft(64, 480000, n_fft=1024), 64 * 480000 * 20, dtype=torch.float32)],
        eager=_eager_stft,
    ),
    "istft": Suite(
        [
            Case("hann", _istft(2, 9, 32), FLOAT32),
            Case("learned window", _istft(2, 7, 25, True, hop_length=7, length=40, normalized=True), FLOAT32),
            Case("no window", _complex_input(16, 5, n_fft=16, center=False, length=50), FLOAT32),
            Case("speech", _istft(3, 300, 400, hop_length=160), FLOAT32, "large"),
            Case("over 2 GiB", _istft(1300, 1876, 1024), FLOAT32, "huge"),
        ]
    ),
    "spectral_filter": Suite(
        [
            Case("one filter", _two(_complex, (3, 65), (65,)), FLOAT32),
            Case("both broadcast", _two(_complex, (2, 1, 3, 9), (4, 1, 9)), FLOAT32),
            Case("real gains", lambda make: call(_complex(make, 3, 9).conj(), make.randn(3, 1)), FLOAT32),
            Case("empty batch", _two(_complex, (0, 9), (9,)), FLOAT32),
            Case("over 2 GiB", _two(_complex, (600000, 2049), (2049,)), FLOAT32, "huge"),
        ]
    ),
    "spectral_conv": Suite(
        [
            Case("one block", _conv((3, 300), (100,)), FLOAT32),
            Case("depthwise", _conv((2, 3, 100), (3, 4)), FLOAT32 + BFLOAT16),
            Case("longer filter", _conv((2, 1, 7), (3, 20)), FLOAT32),
            Case("one sample", _conv((1,), (1,)), FLOAT32),
            Case("empty batch", _conv((0, 50), (40,)), FLOAT32),
            Case("very long filter", _conv((7000,), (6500,)), FLOAT32),
            Case("2048 by 2048", _conv((2, 5, 2048), (2, 1, 2048)), FLOAT32, "large"),
            Case("overlap-save", _conv((3, 2, 100000), (2, 50)), FLOAT32, "large"),
            Case("too long for a CPU", _conv((110000,), (100000,)), FLOAT16, "large"),
            Case("over 2 GiB", _conv((1100000, 2048), (2048,)), FLOAT32, "huge"),
        ],
        [
            _conv_row("cuda", 16384, 2048, 2048),
            _conv_row("cuda", 16384, 2048, 2048, backward=True),
            _conv_row("cuda", 16384, 2048, 4),
            _conv_row("cpu", 2048, 2048, 2048),
        ],
    ),
}
