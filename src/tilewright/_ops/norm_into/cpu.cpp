// The norms for serving. A row is widened into scratch memory as it is read, so the results may lie over the inputs.
#include <cmath>

#include "_kernels/formats/float8.h"

namespace tw::TW_ISA {
namespace {

// Fills `values` with a row of x plus the residual, stores that in `total`, and returns the sum of its squares.
double read_row(const Tensor& xs, const Tensor& residuals, const Tensor& totals, Index row, float* values) {
  double squares = 0;
  const auto keep = [&](auto value_at) TW_LAMBDA {
    squares = sum_squares(xs.size(-1), [=](Index i, auto lanes) TW_LAMBDA {
      const Vec value = value_at(i, lanes);
      store(values + i, value);
      return value;
    });
  };
  with_float_type(xs.dtype, [&]<class X>(X) {
    const X* x = xs.row<X>(row);
    if (!residuals)
      return keep([=](Index i, auto lanes) TW_LAMBDA { return prefetch_ahead(x + i), load(x + i, lanes); });
    with_float_type(residuals.dtype, [&]<class Residual>(Residual) {
      const Residual* residual = residuals.row<Residual>(row);
      Residual* total = totals.row<Residual>(row);
      keep([=](Index i, auto lanes) TW_LAMBDA {
        prefetch_ahead(x + i), prefetch_ahead(residual + i);
        const Vec value = load(x + i, lanes) + load(residual + i, lanes);
        store(total + i, value, lanes);
        return value;
      });
    });
  });
  return squares;
}

// Takes the mean off, and returns the sum of the squares that are left.
double center_row(float* values, Index width) {
  const float mean = static_cast<float>(
      sum_vectors(width, [=](Vec sum, Index i, auto) TW_LAMBDA { return sum + load(values + i); }) / width);
  return sum_squares(width, [=](Index i, auto lanes) TW_LAMBDA {
    const Vec value = pad(load(values + i) - mean, lanes, 0.f);
    store(values + i, value);
    return value;
  });
}

// The result is multiplied by `factor`, and divided by `scale` if there is one.
void norm_into(Tensor x, Tensor residual, Tensor weight, Tensor bias, Tensor scale, Tensor out, Tensor total,
               float factor, float eps, float offset, bool centered) {
  if (x.numel() == 0) return;
  const Index width = x.size(-1), padded = round_up(width, kLanes);
  if (scale) factor /= *scale.as<float>();
  const Buffer<float> parameters(2 * padded);
  float *weights = parameters.data(), *biases = weights + padded;
  widen_vector(weight, width, offset, 1.f, weights);
  widen_vector(bias, width, 0.f, -0.f, biases);
  if (out.data != x.data) advise_huge_pages(out);
  parallel_for(x.rows(), width, [&](Index begin, Index end) {
    const Buffer<float> scratch(padded);
    float* values = scratch.data();
    for (Index row = begin; row < end; ++row) {
      double squares = read_row(x, residual, total, row, values);
      if (centered) squares = center_row(values, width);
      const float rstd = static_cast<float>(1 / std::sqrt(squares / width + eps));
      char* target = out.as<char>() + row_offset(out, row) * item_size(out.dtype);
      store_row(out.dtype, target, width, [=](Index i, auto lanes) TW_LAMBDA {
        return fma(load(values + i) * rstd, load(weights + i, lanes), load(biases + i, lanes)) * factor;
      });
    }
  });
}

TW_EXPORT(norm_into);

}  // namespace
}  // namespace tw::TW_ISA
