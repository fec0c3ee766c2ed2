// The passes around the vendor's FFT: frames, overlap-add, products, and the DCT's reordering and rotation.
#include <cmath>
#include <numbers>

#include "_kernels/simd/kernel.h"
#include "_kernels/simd/shuffles.h"

namespace tw::TW_ISA {
namespace {

constexpr Index kSpan = 2048;
constexpr auto kEveryLane = std::make_index_sequence<kLanes>{};

// Calls body(row, begin, end) on spans that cover each row, so that one long row can use every thread.
template <class Body> void for_each_span(Index rows, Index width, Body body) {
  const Index spans = ceil_div(width, kSpan);
  parallel_for(rows * spans, std::min(width, kSpan), [&](Index first, Index last) {
    for (Index task = first; task < last; ++task) {
      const Index begin = task % spans * kSpan;
      body(task / spans, begin, std::min(width, begin + kSpan));
    }
  });
}

TW_INLINE Vec reversed(Vec v, Full) {
  return shuffle(v, v, [](int lane) constexpr { return kLanes - 1 - lane; }, kEveryLane);
}
TW_INLINE Vec reversed(Vec v, Partial lanes) {
  Vec result{};
  for (int lane = 0; lane < lanes.count; ++lane) result[lane] = v[lanes.count - 1 - lane];
  return result;
}
// Lane i is the element i places before `last`.
template <class T> TW_INLINE Vec load_backwards(const T* last, auto lanes) {
  return reversed(load(last + 1 - lane_count(lanes), lanes), lanes);
}
template <class T> TW_INLINE void store_backwards(T* last, Vec value, auto lanes) {
  store(last + 1 - lane_count(lanes), reversed(value, lanes), lanes);
}

void spectral_frame(Tensor x, Tensor window, Tensor result, Index hop, Index offset, bool reflect, float scale) {
  const Index length = x.size(1), frames = result.size(-2), size = result.size(-1);
  const float* weights = window.as<float>();
  const bool weighted = static_cast<bool>(window);
  advise_huge_pages(result);
  with_float_type(x.dtype, [&]<class X>(X) {
    for_each_span(result.rows(), size, [&](Index row, Index begin, Index end) {
      const X* source = x.row<X>(row / frames);
      float* target = result.as<float>() + row * size;
      const auto put = [=](Index j, Vec value, auto lanes) TW_LAMBDA {
        store(target + j, (weighted ? value * load(weights + j, lanes) : value) * scale, lanes);
      };
      const Index shift = row % frames * hop - offset;
      const Index first = std::clamp(-shift, begin, end), last = std::clamp(length - shift, first, end);
      for_each_vector(last - first, [=](Index i, auto lanes)
                                        TW_LAMBDA { put(first + i, load(source + shift + first + i, lanes), lanes); });
      const auto outside = [&](Index from, Index to, Index mirror) {
        if (!reflect) return std::fill(target + from, target + to, 0.f);
        for_each_vector(to - from, [=](Index i, auto lanes) TW_LAMBDA {
          put(from + i, load_backwards(source + (mirror - shift - from - i), lanes), lanes);
        });
      };
      outside(begin, first, 0);
      outside(last, end, 2 * (length - 1));
    });
  });
}

void spectral_overlap_add(Tensor frames, Tensor window, Tensor divisor, Tensor result, Index hop, Index offset,
                          float scale) {
  const Index length = result.size(-1), count = frames.size(-2), size = frames.size(-1);
  advise_huge_pages(result);
  for_each_span(result.rows(), length, [&](Index row, Index begin, Index end) {
    alignas(64) float sums[kSpan];
    std::fill_n(sums, end - begin, 0.f);
    const Index earliest = ceil_div(std::max<Index>(begin + offset - size + 1, 0), hop);
    for (Index frame = earliest; frame < count && frame * hop - offset < end; ++frame) {
      const Index shift = frame * hop - offset, first = std::max(begin, shift);
      const float* source = frames.as<float>() + (row * count + frame) * size + first - shift;
      const float* weights = window ? window.as<float>() + first - shift : nullptr;
      for_each_vector(
          std::min(end, shift + size) - first, [=, sum = sums + first - begin](Index i, auto lanes) TW_LAMBDA {
            store(sum + i,
                  fma(load(source + i, lanes), weights ? load(weights + i, lanes) : splat(1.f), load(sum + i, lanes)),
                  lanes);
          });
    }
    const float* divisors = divisor ? divisor.as<float>() + begin : nullptr;
    with_float_type(result.dtype, [&]<class Y>(Y) {
      for_each_vector(end - begin,
                      [=, sum = +sums, target = result.as<Y>() + row * length + begin](Index i, auto lanes) TW_LAMBDA {
                        const Vec value = load(sum + i, lanes) * scale;
                        store(target + i, divisors ? value / load(divisors + i, lanes) : value, lanes);
                      });
    });
  });
}

// `result` may be `a`.
void spectral_multiply(Tensor a, Tensor b, Tensor result, Index a_repeats, Index b_repeats, bool conjugate) {
  const Index width = result.size(-1);
  const Vec signs = (lane_numbers() & 1) == (conjugate ? 0 : 1) ? splat(1.f) : splat(-1.f);
  advise_huge_pages(result);
  for_each_span(result.rows(), width, [&](Index row, Index begin, Index end) {
    const float *left = a.row<float>(row / a_repeats % a.size(0)) + begin,
                *right = b.row<float>(row / b_repeats % b.size(0)) + begin;
    for_each_vector(end - begin, [=, target = result.as<float>() + row * width + begin](Index i, auto lanes) TW_LAMBDA {
      const Vec u = load(left + i, lanes), v = load(right + i, lanes);
      const Vec real = shuffle(v, v, [](int lane) constexpr { return lane & ~1; }, kEveryLane);
      const Vec imaginary = shuffle(v, v, [](int lane) constexpr { return lane | 1; }, kEveryLane);
      store(target + i, fma(u, real, swap_pairs(u) * imaginary * signs), lanes);
    });
  });
}

// The even samples in order, then the odd ones backwards.
void dct_fold(Tensor x, Tensor folded) {
  const Index n = x.size(1);
  advise_huge_pages(folded);
  with_float_type(x.dtype, [&]<class X>(X) {
    for_each_span(x.size(0), ceil_div(n, 2), [&](Index row, Index begin, Index end) {
      const X* source = x.row<X>(row);
      float* target = folded.row<float>(row);
      for_each_vector(std::min(end, n / 2) - begin, [=](Index i, auto lanes) TW_LAMBDA {
        const auto [even, odd] = load_pairs(source + 2 * (begin + i), lanes);
        store(target + begin + i, even, lanes);
        store_backwards(target + n - 1 - begin - i, odd, lanes);
      });
      if (end > n / 2) target[n / 2] = load_one(source + n - 1);
    });
  });
}

void dct_unfold(Tensor folded, Tensor y) {
  const Index n = y.size(-1);
  advise_huge_pages(y);
  with_float_type(y.dtype, [&]<class Y>(Y) {
    for_each_span(y.rows(), ceil_div(n, 2), [&](Index row, Index begin, Index end) {
      const float* source = folded.row<float>(row);
      Y* target = y.as<Y>() + row * n;
      for_each_vector(std::min(end, n / 2) - begin, [=](Index i, auto lanes) TW_LAMBDA {
        store_pairs(target + 2 * (begin + i), load(source + begin + i, lanes),
                    load_backwards(source + n - 1 - begin - i, lanes), lanes);
      });
      if (end > n / 2) store_one(target + n - 1, source[n / 2]);
    });
  });
}

// `scale` times the cosine and sine of πk / 2n, for k from 1 to n / 2. The angle is at most π/4, where Taylor's series
// are short.
struct Rotations {
  Buffer<float> cosines, sines;
  Rotations(Index n, float scale) : cosines(n / 2), sines(n / 2) {
    const float step = static_cast<float>(std::numbers::pi / (2 * n));
    for_each_vector(n / 2, [=, c = cosines.data(), s = sines.data()](Index i, auto lanes) TW_LAMBDA {
      const Vec angle = (__builtin_convertvector(lane_numbers(), Vec) + static_cast<float>(i + 1)) * step,
                square = angle * angle;
      store(c + i, polynomial(square, -1.f / 3628800, 1.f / 40320, -1.f / 720, 1.f / 24, -0.5f, 1.f) * scale, lanes);
      store(s + i, polynomial(square, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6, 1.f) * angle * scale, lanes);
    });
  }
};

// Term k of the spectrum, rotated, holds results k and n - k.
void dct_from_spectrum(Tensor pairs, Tensor y, float first, float rest) {
  const Index n = y.size(-1);
  const Rotations rotations(n, rest);
  advise_huge_pages(y);
  with_float_type(y.dtype, [&]<class Y>(Y) {
    for_each_span(y.rows(), std::max<Index>(n / 2, 1), [&](Index row, Index begin, Index end) {
      const float *source = pairs.row<float>(row), *c = rotations.cosines.data(), *s = rotations.sines.data();
      Y* target = y.as<Y>() + row * n;
      if (begin == 0) store_one(target, source[0] * first);
      for_each_vector(std::min(end, n / 2) - begin, [=](Index i, auto lanes) TW_LAMBDA {
        const Index k = begin + i + 1;
        const auto [re, im] = load_pairs(source + 2 * k, lanes);
        const Vec cosine = load(c + k - 1, lanes), sine = load(s + k - 1, lanes);
        store_backwards(target + n - k, fma(re, sine, -im * cosine), lanes);
        store(target + k, fma(re, cosine, im * sine), lanes);
      });
    });
  });
}

void dct_to_spectrum(Tensor x, Tensor pairs, float first, float rest) {
  const Index n = x.size(1);
  const Rotations rotations(n, rest);
  advise_huge_pages(pairs);
  with_float_type(x.dtype, [&]<class X>(X) {
    for_each_span(x.size(0), std::max<Index>(n / 2, 1), [&](Index row, Index begin, Index end) {
      const X* source = x.row<X>(row);
      const float *c = rotations.cosines.data(), *s = rotations.sines.data();
      float* target = pairs.row<float>(row);
      if (begin == 0) target[0] = load_one(source) * first, target[1] = 0.f;
      for_each_vector(std::min(end, n / 2) - begin, [=](Index i, auto lanes) TW_LAMBDA {
        const Index k = begin + i + 1;
        const Vec low = load(source + k, lanes), high = load_backwards(source + n - k, lanes);
        const Vec cosine = load(c + k - 1, lanes), sine = load(s + k - 1, lanes);
        store_pairs(target + 2 * k, fma(low, cosine, high * sine), fma(low, sine, -high * cosine), lanes);
      });
    });
  });
}

TW_EXPORT(spectral_frame);
TW_EXPORT(spectral_overlap_add);
TW_EXPORT(spectral_multiply);
TW_EXPORT(dct_fold);
TW_EXPORT(dct_unfold);
TW_EXPORT(dct_from_spectrum);
TW_EXPORT(dct_to_spectrum);

}  // namespace
}  // namespace tw::TW_ISA
