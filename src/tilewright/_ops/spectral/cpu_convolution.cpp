// Convolution, directly or through an FFT that stays in cache.
//
// A real signal of 2M samples, taken modulo z^M - i, is M complex points: the first half real and the second imaginary.
// A product modulo that polynomial is the real convolution, with any overhang wrapped round and negated. The transform
// splits z^n - c into z^(n/2) ∓ √c until single points remain, so each block of butterflies has one twiddle, and the
// spectrum's order does not matter.
#include <cmath>
#include <numbers>

#include "_kernels/simd/kernel.h"
#include "_kernels/simd/shuffles.h"

namespace tw::TW_ISA {
namespace {

constexpr Index kMostPoints = 1 << 16;

struct Complex {
  Vec re, im;
};

struct Points {
  float *re, *im;
  TW_INLINE Complex get(Index i) const { return {load(re + i), load(im + i)}; }
  TW_INLINE void set(Index i, Complex z) const { store(re + i, z.re), store(im + i, z.im); }
  TW_INLINE Points from(Index i) const { return {re + i, im + i}; }
};

struct Block : Points {
  Buffer<float> memory;
  // The gap keeps the two halves out of each other's cache sets.
  explicit Block(Index points) : Points{}, memory(2 * points + 48) { re = memory.data(), im = re + points + 48; }
};

// √c for every node of the tree of splits, stored as a heap: node 1 is the root, and n splits into 2n and 2n + 1.
Points twiddles() {
  static const struct Table : Block {
    Table() : Block(kMostPoints) {
      Buffer<double> angles(kMostPoints);
      for (Index node = 1; node < kMostPoints; ++node) {
        angles[node] = node == 1 ? std::numbers::pi / 4 : (angles[node / 2] + node % 2 * std::numbers::pi) / 2;
        re[node] = static_cast<float>(std::cos(angles[node])), im[node] = static_cast<float>(std::sin(angles[node]));
      }
    }
  } table;
  return table;
}

TW_INLINE Complex twiddle(Points table, Index node) { return {splat(table.re[node]), splat(table.im[node])}; }

// (a, b) becomes (a + wb, a - wb).
TW_INLINE void butterfly(Complex& a, Complex& b, Complex w) {
  const Complex sum{fma(w.re, b.re, fma(-w.im, b.im, a.re)), fma(w.re, b.im, fma(w.im, b.re, a.im))};
  b = {fma(splat(2.f), a.re, -sum.re), fma(splat(2.f), a.im, -sum.im)};
  a = sum;
}

// Undoes `butterfly`, but for a factor of 2.
TW_INLINE void inverse_butterfly(Complex& a, Complex& b, Complex w) {
  const Complex gap{a.re - b.re, a.im - b.im};
  a = {a.re + b.re, a.im + b.im};
  b = {fma(gap.re, w.re, gap.im * w.im), fma(gap.im, w.re, -gap.re * w.im)};
}

// Two stages at once, on four vectors.
struct Radix4 {
  Complex root, left, right;
  TW_INLINE Radix4(Points table, Index node)
      : root(twiddle(table, node)), left(twiddle(table, 2 * node)), right(twiddle(table, 2 * node + 1)) {}
  TW_INLINE void forward(Complex& a, Complex& b, Complex& c, Complex& d) const {
    butterfly(a, c, root), butterfly(b, d, root), butterfly(a, b, left), butterfly(c, d, right);
  }
  TW_INLINE void backward(Complex& a, Complex& b, Complex& c, Complex& d) const {
    inverse_butterfly(a, b, left), inverse_butterfly(c, d, right), inverse_butterfly(a, c, root),
        inverse_butterfly(b, d, root);
  }
};

// Exchanges runs between two vectors, so that points `Run` lanes apart come to share a lane. Its own inverse.
template <int Run> TW_INLINE void swap_runs(Complex& a, Complex& b) {
  const Complex low{interleave<Run, 2 * Run, false>(a.re, b.re), interleave<Run, 2 * Run, false>(a.im, b.im)};
  b = {interleave<Run, 2 * Run, true>(a.re, b.re), interleave<Run, 2 * Run, true>(a.im, b.im)};
  a = low;
}

// The twiddles of the descendants of `node` that have 2 * Run points, each over its own lanes.
template <int Run> TW_INLINE Complex lane_twiddles(Points table, Index node) {
  const Complex w = table.get(node * (kLanes / Run));
  constexpr auto source = [](int lane) constexpr { return lane / Run; };
  constexpr auto lanes = std::make_index_sequence<kLanes>{};
  return {shuffle(w.re, w.re, source, lanes), shuffle(w.im, w.im, source, lanes)};
}

// The stages within a vector, for the halves (a, b) and (c, d) of `node`'s two children, with `middle` at the bottom.
template <int Run, bool kReturns>
TW_INLINE void within_lanes(Points table, Index node, Complex& a, Complex& b, Complex& c, Complex& d, auto middle) {
  if constexpr (Run == 0) {
    middle();
  } else {
    const Complex left = lane_twiddles<Run>(table, 2 * node), right = lane_twiddles<Run>(table, 2 * node + 1);
    swap_runs<Run>(a, b), swap_runs<Run>(c, d), butterfly(a, b, left), butterfly(c, d, right);
    within_lanes<Run / 2, kReturns>(table, node, a, b, c, d, middle);
    if constexpr (kReturns)
      inverse_butterfly(a, b, left), inverse_butterfly(c, d, right), swap_runs<Run>(a, b), swap_runs<Run>(c, d);
  }
}

TW_INLINE Complex times(Complex a, Complex b) { return {fma(a.re, b.re, -a.im * b.im), fma(a.re, b.im, a.im * b.re)}; }

// Transforms `size` points in place, depth first. With kFilters it also multiplies by `filter` and transforms back.
template <bool kFilters> void transform(Points table, Index node, Points z, Points filter, Index size) {
  const Index quarter = size / 4, half = size / 2;
  const auto sweep = [=](auto step) TW_LAMBDA {
    for (Index i = 0; i < quarter; i += kLanes) {
      Complex a = z.get(i), b = z.get(i + quarter), c = z.get(i + half), d = z.get(i + half + quarter);
      step(a, b, c, d);
      z.set(i, a), z.set(i + quarter, b), z.set(i + half, c), z.set(i + half + quarter, d);
    }
  };
  const Radix4 w(table, node);
  if (quarter == kLanes) {
    return sweep([=](Complex& a, Complex& b, Complex& c, Complex& d) TW_LAMBDA {
      w.forward(a, b, c, d);
      within_lanes<kLanes / 2, kFilters>(table, node, a, b, c, d, [&]() TW_LAMBDA {
        if constexpr (kFilters) {
          a = times(a, filter.get(0)), b = times(b, filter.get(kLanes));
          c = times(c, filter.get(2 * kLanes)), d = times(d, filter.get(3 * kLanes));
        }
      });
      if constexpr (kFilters) w.backward(a, b, c, d);
    });
  }
  if (__builtin_ctzll(size / kLanes) % 2) {
    sweep([=](auto& a, auto& b, auto& c, auto& d) TW_LAMBDA { butterfly(a, c, w.root), butterfly(b, d, w.root); });
    for (Index i = 0; i < 2; ++i)
      transform<kFilters>(table, 2 * node + i, z.from(i * half), filter.from(i * half), half);
    if (kFilters)
      sweep([=](auto& a, auto& b, auto& c, auto& d)
                TW_LAMBDA { inverse_butterfly(a, c, w.root), inverse_butterfly(b, d, w.root); });
  } else {
    sweep([=](auto&... four) TW_LAMBDA { w.forward(four...); });
    for (Index i = 0; i < 4; ++i)
      transform<kFilters>(table, 4 * node + i, z.from(i * quarter), filter.from(i * quarter), quarter);
    if (kFilters) sweep([=](auto&... four) TW_LAMBDA { w.backward(four...); });
  }
}

// `count` samples of a row from `origin` on, times `scale`, with zeros past the row's ends.
void read_padded(const Tensor& rows, Index row, Index origin, Index count, float scale, float* target) {
  const Index first = std::clamp<Index>(-origin, 0, count), last = std::clamp(rows.size(1) - origin, first, count);
  std::fill(target, target + first, 0.f);
  std::fill(target + last, target + count, 0.f);
  with_float_type(rows.dtype, [&]<class X>(X) {
    for_each_vector(last - first, [=, source = rows.row<X>(row) + origin + first](Index i, auto lanes) TW_LAMBDA {
      prefetch_ahead(source + i);
      store(target + first + i, load(source + i, lanes) * scale, lanes);
    });
  });
}

void write_run(const float* source, Index count, const Tensor& y, Index at) {
  with_float_type(y.dtype, [&]<class Y>(Y) {
    for_each_vector(count, [=, target = y.as<Y>() + at](Index i, auto lanes)
                               TW_LAMBDA { store(target + i, load(source + i, lanes), lanes); });
  });
}

void convolve_in_blocks(Tensor x, Tensor w, Tensor y, Index repeats, Index points, Index origin, Index lead,
                        Index step) {
  if (points > kMostPoints || points < 4 * kLanes) fail_value("convolve_in_blocks: no transform has this many points");
  const Index length = y.size(-1), blocks = ceil_div(length, step), filters = w.size(0), sharing = x.size(0) / filters;
  const Points table = twiddles();
  advise_huge_pages(y);
  // Rows are taken filter by filter, so that a thread transforms each filter once.
  parallel_for(x.size(0) * blocks, 8 * points, [&](Index begin, Index end) {
    const Block z(points), spectrum(points);
    const auto read = [&](const Tensor& rows, Index row, Index from, float scale, Points target) {
      read_padded(rows, row, from, points, scale, target.re);
      read_padded(rows, row, from + points, points, scale, target.im);
    };
    for (Index task = begin, held = -1; task < end; ++task) {
      const Index filter = task / blocks / sharing, user = task / blocks % sharing, first = task % blocks * step;
      const Index row = (user / repeats * filters + filter) * repeats + user % repeats;
      if (held != filter) {
        read(w, held = filter, 0, 1.f / points, spectrum);
        transform<false>(table, 1, spectrum, spectrum, points);
      }
      read(x, row, origin + first, 1.f, z);
      transform<true>(table, 1, z, spectrum, points);
      const Index count = std::min(step, length - first), low = std::clamp<Index>(points - lead, 0, count);
      write_run(z.re + lead, low, y, row * length + first);
      write_run(z.im + std::max<Index>(lead - points, 0), count - low, y, row * length + first + low);
    }
  });
}

void convolve_directly(Tensor x, Tensor w, Tensor y, Index repeats, Index start) {
  constexpr Index kSpan = 2048, kVectors = 8;
  const Index length = y.size(-1), spans = ceil_div(length, kSpan), taps = w.size(1);
  advise_huge_pages(y);
  parallel_for(x.size(0) * spans, std::min(length, kSpan) * (1 + taps / 4), [&](Index begin, Index end) {
    Buffer<float> window(kSpan + taps), results(kSpan);
    for (Index task = begin; task < end; ++task) {
      const Index row = task / spans, first = task % spans * kSpan, count = std::min(kSpan, length - first);
      const float *filter = w.row<float>(row / repeats % w.size(0)), *newest = window.data() + taps - 1;
      read_padded(x, row, start + first - taps + 1, round_up(count, kVectors * kLanes) + taps - 1, 1.f, window.data());
      for (Index i = 0; i < count; i += kVectors * kLanes) {
        Vec sums[kVectors] = {};
        for (Index tap = 0; tap < taps; ++tap) {
#pragma GCC unroll 8
          for (Index v = 0; v < kVectors; ++v)
            sums[v] = fma(load(newest + i + v * kLanes - tap), splat(filter[tap]), sums[v]);
        }
#pragma GCC unroll 8
        for (Index v = 0; v < kVectors; ++v) store(results.data() + i + v * kLanes, sums[v]);
      }
      write_run(results.data(), count, y, row * length + first);
    }
  });
}

// partials[row, span, lag] is one span's share of Σ dy[row, lag + j] · other[row, j]. All are float32.
void correlate_directly(Tensor dy, Tensor other, Tensor partials) {
  const Index spans = partials.size(1), lags = partials.size(2), length = other.size(1), span = ceil_div(length, spans);
  parallel_for(dy.size(0) * spans, span * (1 + lags / 4), [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index first = task % spans * span, count = std::min(span, length - first);
      const float* fixed = other.row<float>(task / spans) + first;
      for (Index lag = 0; lag < lags; ++lag) {
        const float* sliding = dy.row<float>(task / spans) + first + lag;
        partials.as<float>()[task * lags + lag] =
            static_cast<float>(sum_vectors(count, [=](Vec sum, Index i, auto lanes) TW_LAMBDA {
              return fma(load(sliding + i, lanes), load(fixed + i, lanes), sum);
            }));
      }
    }
  });
}

TW_EXPORT(convolve_in_blocks);
TW_EXPORT(convolve_directly);
TW_EXPORT(correlate_directly);

}  // namespace
}  // namespace tw::TW_ISA
