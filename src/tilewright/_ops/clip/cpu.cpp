// Gradient clipping over a list of dense tensors, cut into pieces that do not depend on the thread count.
#include <cmath>

#include "_simd/kernel.h"

namespace tw::TW_ISA {
namespace {

constexpr Index kPiece = 1 << 16;

class Pieces {
 public:
  explicit Pieces(TensorList tensors) : tensors_(tensors), ends_(tensors.count) {
    for (Index i = 0; i < tensors.count; ++i) {
      ends_[i] = count += ceil_div(tensors[i].numel(), kPiece);
      elements_ += tensors[i].numel();
    }
  }

  // Calls body(T{}, piece, tensor, first, length) on every piece.
  template <class Body> void for_each(Body body) const {
    parallel_for(count, ceil_div(elements_, std::max<Index>(count, 1)), [&](Index begin, Index end) {
      Index tensor = 0;
      for (Index piece = begin; piece < end; ++piece) {
        while (piece >= ends_[tensor]) ++tensor;
        const Index first = (piece - (tensor ? ends_[tensor - 1] : 0)) * kPiece;
        const Index length = std::min(kPiece, tensors_[tensor].numel() - first);
        with_float_type(tensors_[tensor].dtype, [&](auto type) { body(type, piece, tensor, first, length); });
      }
    });
  }

  // The sum, or the largest, of what measure(data, length) finds in each piece. NaN is kept.
  template <class Measure> double reduce(bool largest, Measure measure) const {
    Buffer<double> found(count);
    for_each([&]<class T>(T, Index piece, Index tensor, Index first, Index length) {
      found[piece] = measure(tensors_[tensor].template as<T>() + first, length);
    });
    double total = 0;
    for (Index piece = 0; piece < count; ++piece) {
      if (!largest) total += found[piece];
      else if (found[piece] > total || std::isnan(found[piece])) total = found[piece];
    }
    return total;
  }

  template <class Term> double sum(Term term) const {
    return reduce(false, [=](const auto* data, Index length) {
      return sum_vectors(length, [=](Vec total, Index i, auto lanes) TW_LAMBDA {
        prefetch_ahead(data + i);
        return term(total, load(data + i, lanes));
      });
    });
  }

  Index count = 0;

 private:
  TensorList tensors_;
  Buffer<Index> ends_;
  Index elements_ = 0;
};

// As integers, magnitudes sort as they do as floats, and NaN comes above them all.
TW_INLINE Vec larger_magnitude(Vec a, Vec b) { return (Ints)a > (Ints)b ? a : b; }

double largest_magnitude(const Pieces& pieces) {
  return pieces.reduce(true, [](const auto* data, Index length) {
    const Vec top = fold_vectors(0, length, Vec{}, [=](Vec top, Index i, auto lanes) TW_LAMBDA {
      prefetch_ahead(data + i);
      return larger_magnitude(top, abs(load(data + i, lanes)));
    }, larger_magnitude);
    return std::isnan(reduce_sum(top)) ? kNaN : reduce_max(top);
  });
}

double total_norm(const Pieces& pieces, double p) {
  if (p == 2) return std::sqrt(pieces.sum([](Vec total, Vec x) TW_LAMBDA { return fma(x, x, total); }));
  if (p == 1) return pieces.sum([](Vec total, Vec x) TW_LAMBDA { return total + abs(x); });
  const float unit = static_cast<float>(largest_magnitude(pieces)), power = static_cast<float>(p);
  if (std::isinf(p) || unit == 0 || !std::isfinite(unit)) return unit;
  // In units of the largest, no power overflows.
  const double sum = pieces.sum([=](Vec total, Vec x) TW_LAMBDA { return total + exp_bounded(log(abs(x) / unit) * power); });
  return unit * std::pow(sum, 1 / p);
}

// Measures `norm` unless p is 0, then scales `sources` into `targets`, which may be the same tensors or none.
void clip_gradients(TensorList sources, TensorList targets, Tensor norm, double p, float max_norm) {
  const Pieces pieces(sources);
  float& total = *norm.as<float>();
  if (p != 0) total = static_cast<float>(total_norm(pieces, p));
  if (!targets.count) return;

  bool in_place = true;
  for (Index i = 0; i < sources.count; ++i) in_place &= sources[i].data == targets[i].data;
  const float ratio = max_norm / (total + 1e-6f), factor = ratio > 1 ? 1 : ratio;
  if (in_place && factor == 1) return;
  for (Index i = 0; i < targets.count && !in_place; ++i) advise_huge_pages(targets[i]);
  pieces.for_each([&]<class T>(T, Index, Index tensor, Index first, Index length) {
    const T* source = sources[tensor].as<T>() + first;
    T* target = targets[tensor].as<T>() + first;
    for_each_vector(length, [=](Index i, auto lanes) TW_LAMBDA {
      prefetch_ahead(source + i);
      store(target + i, load(source + i, lanes) * factor, lanes);
    });
  });
}

TW_EXPORT(clip_gradients);

}  // namespace
}  // namespace tw::TW_ISA
