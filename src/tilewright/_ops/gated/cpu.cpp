// Gated activations. With no `up`, each row of `gate` is [gate | up], and so is each row of `dgate`.
#include "_kernels/simd/activations.h"

namespace tw::TW_ISA {
namespace {

// Calls body(Activation, T, row, column, count) on pieces of rows, so that one long row is shared out too.
template <class Body> void for_each_piece(const Tensor& shape, int activation, Body body) {
  constexpr Index kPiece = 1 << 14;
  const Index width = shape.ndim ? shape.size(-1) : 1, pieces = ceil_div(width, kPiece);
  with_float_type(shape.dtype, [&](auto type) {
    parallel_for(shape.rows() * pieces, 2 * std::min(width, kPiece), [&](Index begin, Index end) {
      for (Index piece = begin; piece < end; ++piece) {
        const Index row = piece / pieces, column = piece % pieces * kPiece, count = std::min(kPiece, width - column);
        if (activation == 0) body(Silu{}, type, row, column, count);
        else if (activation == 1) body(Gelu{}, type, row, column, count);
        else body(GeluTanh{}, type, row, column, count);
      }
      finish_streaming();
    });
  });
}

template <class T> T* second_half(const Tensor& first, const Tensor& second, Index row) {
  return second ? second.row<T>(row) : first.row<T>(row) + first.size(-1) / 2;
}

void gated_forward(Tensor gate, Tensor up, Tensor y, int activation) {
  const bool streaming = prepare_output(y);
  for_each_piece(y, activation, [&]<class Activation, class T>(Activation, T, Index row, Index column, Index count) {
    const T *gates = gate.row<T>(row) + column, *ups = second_half<T>(gate, up, row) + column;
    T* target = y.row<T>(row) + column;
    for_each_vector(count, streaming, [=](Index i, auto lanes) TW_LAMBDA {
      prefetch_ahead(gates + i);
      prefetch_ahead(ups + i);
      store(target + i, Activation::at(load(gates + i, lanes)).value * load(ups + i, lanes), lanes);
    });
  });
}

// With `y`, which may be `dy`, the forward's result is written again too.
void gated_backward(Tensor dy, Tensor gate, Tensor up, Tensor dgate, Tensor dup, Tensor y, int activation) {
  // No streaming: part-filled cache lines of two outputs evict each other, which halves the speed on Zen.
  advise_huge_pages(dgate);
  if (dup) advise_huge_pages(dup);
  for_each_piece(dy, activation, [&]<class Activation, class T>(Activation, T, Index row, Index column, Index count) {
    const T *grads = dy.row<T>(row) + column, *gates = gate.row<T>(row) + column;
    const T* ups = second_half<T>(gate, up, row) + column;
    T *dgates = dgate.row<T>(row) + column, *dups = second_half<T>(dgate, dup, row) + column;
    T* again = y ? y.row<T>(row) + column : nullptr;
    for_each_vector(count, [=](Index i, auto lanes) TW_LAMBDA {
      prefetch_ahead(grads + i);
      prefetch_ahead(gates + i);
      prefetch_ahead(ups + i);
      const Vec grad = load(grads + i, lanes), multiplier = load(ups + i, lanes);
      const Activated activated = Activation::at(load(gates + i, lanes));
      store(dgates + i, grad * multiplier * activated.slope, lanes);
      store(dups + i, grad * activated.value, lanes);
      if (again) store(again + i, activated.value * multiplier, lanes);
    });
  });
}

TW_EXPORT(gated_forward);
TW_EXPORT(gated_backward);

}  // namespace
}  // namespace tw::TW_ISA
