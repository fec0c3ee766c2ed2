"""How one output or gradient is judged. A suite takes one of these comparisons, or brings its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from tilewright._testing.suite import Arguments

# The floor under "twice PyTorch's own error", in units of the last place of a tensor's largest value.
_FLOOR_ULPS = {torch.float32: 8.0, torch.float16: 1.5, torch.bfloat16: 1.5}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Comparison(NamedTuple):
    """A result's largest error, and the most that passes."""

    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed

    @property
    def share(self) -> float:
        """How much of the allowed error was used."""
        return self.error / self.allowed if self.allowed else math.inf if self.error else 0.0


@dataclass(frozen=True)
class Expected:
    """All that is known of one result. Back ends share it, so what follows from it is computed once."""

    name: str  # as "output 0" or "gradient 2"
    shape: torch.Size
    dtype: torch.dtype
    exact: Tensor  # the reference's, from float64 inputs
    eager: Tensor  # eager PyTorch's
    case_dtype: torch.dtype
    arguments: Callable[[], "Arguments"]  # makes the call's arguments again, as float64

    @cached_property
    def _not_finite(self) -> Tensor:
        """Where the right result is NaN or infinite, if only by overflowing its dtype."""
        return ~_real(self.exact).to(self.dtype.to_real()).isfinite()

    def _distances(self, result: Tensor) -> Tensor:
        widened = _real(result).to(torch.float64, copy=True)
        return widened.sub_(_real(self.exact)).abs_().masked_fill_(self._not_finite, 0.0)

    def error_of(self, result: Tensor) -> float:
        """Infinite unless `result` has the right NaNs and infinities, and no others."""
        if self._not_finite.any():
            found = _real(result)[self._not_finite]
            right = _real(self.exact)[self._not_finite].to(found.dtype)
            if not ((found == right) | (found.isnan() & right.isnan())).all():
                return math.inf
        error = self._distances(result).max().item()
        return math.inf if math.isnan(error) else error

    def root_mean_square_error(self, result: Tensor) -> float:
        """Over the values that `result` kept finite."""
        return self._distances(result).nan_to_num_(0.0, 0.0).square_().mean().sqrt().item()

    @cached_property
    def eager_error(self) -> float:
        """Over the values that eager PyTorch kept finite."""
        return self._distances(self.eager).nan_to_num_(0.0, 0.0).max().item()

    @cached_property
    def largest(self) -> float:
        return _real(self.exact).abs().masked_fill_(self._not_finite, 0.0).max().item()


# Gets a result that is not empty, and has the right shape and dtype.
Compare = Callable[[Tensor, Expected], Comparison]


def rounded_once(result: Tensor, expected: Expected) -> Comparison:
    """Floats may be out by twice eager PyTorch's error, or a few units in the last place. The rest must be exact."""
    return _within_rounding(result, expected, result.dtype.to_real())


def rounded_intermediates(result: Tensor, expected: Expected) -> Comparison:
    """For ops with a matrix product, whose float32 results may have passed through the case's dtype."""
    return _within_rounding(result, expected, result.dtype.to_real(), expected.case_dtype)


def clamped_intermediates(result: Tensor, expected: Expected) -> Comparison:
    """Rounding moves some values across a clamp, which turns their gradients on or off, in eager PyTorch too.

    So twice its largest error can be half of a gradient, and the root mean square is held to eager's as well.
    """
    ours, eager = map(expected.root_mean_square_error, (result, expected.eager))
    spread = Comparison(ours, max(3 * eager, _floor(expected, result.dtype, expected.case_dtype)))
    return max(rounded_intermediates(result, expected), spread, key=lambda each: each.share)


def float8_products(result: Tensor, expected: Expected) -> Comparison:
    """Against a reference that rounds as the op does. Hopper's float8 sums are only a little finer than bfloat16."""
    return _within_rounding(result, expected, result.dtype.to_real(), torch.bfloat16)


def chained_float8_products(result: Tensor, expected: Expected) -> Comparison:
    """Where one product's result is rounded for the next, the least difference tips some codes by a whole step.

    So the largest error is left to chance, and is only bounded. The root mean square is what is held to eager's.
    """
    step = torch.finfo(torch.float8_e4m3fn).eps
    largest = Comparison(expected.error_of(result), max(2 * expected.eager_error, 2 * step * expected.largest))
    ours, eager, size = map(expected.root_mean_square_error, (result, expected.eager, torch.zeros_like(result)))
    return max(largest, Comparison(ours, max(2 * eager, step / 2 * size)), key=lambda each: each.share)


def nearest_float8(result: Tensor, expected: Expected) -> Comparison:
    """Each float8 element is the nearest to the exact one, but for float32's error. The rest is `rounded_once`."""
    if result.itemsize != 1:
        return rounded_once(result, expected)
    format = torch.finfo(result.dtype)
    exact = expected.exact.double().clamp(-format.max, format.max)
    half_step = exact.abs().clamp(min=format.smallest_normal).log2().floor().exp2() * format.eps / 2
    excess = ((result.double() - exact).abs() - half_step).masked_fill(exact.isnan() & result.float().isnan(), 0.0)
    allowed = _FLOOR_ULPS[torch.float32] * torch.finfo(torch.float32).eps * exact.nan_to_num().abs().max().item()
    return Comparison(max(excess.nan_to_num(math.inf).max().item(), 0.0), allowed)


def _within_rounding(result: Tensor, expected: Expected, *roundings: torch.dtype) -> Comparison:
    if result.dtype.to_real() not in _FLOOR_ULPS:  # indices and packed bits
        return Comparison(0.0 if same_bits(result, expected.exact.to(result.dtype)) else math.inf, 0.0)
    return Comparison(expected.error_of(result), max(2 * expected.eager_error, _floor(expected, *roundings)))


def _floor(expected: Expected, *roundings: torch.dtype) -> float:
    return max(
        _FLOOR_ULPS[dtype] * torch.finfo(dtype).eps * max(expected.largest, torch.finfo(dtype).tiny)
        for dtype in roundings
    )


def same_bits(a: Tensor, b: Tensor) -> bool:
    def as_integers(tensor: Tensor) -> Tensor:
        real = _real(tensor).resolve_neg()
        return real.view(_INTEGERS[real.itemsize])

    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(as_integers(a), as_integers(b))


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
