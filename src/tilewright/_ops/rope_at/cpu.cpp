// Rotary embedding at given positions. A token's cosines and sines are computed once and serve every head of q and k.
#include <cmath>
#include <numbers>

#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA {
namespace {

typedef double Doubles __attribute__((vector_size(kLanes * 8)));

constexpr double kTau = 2 * std::numbers::pi;

struct Angles {
  float *cos, *sin;  // one a pair; when interleaved, one a feature, with the first of a pair's sines negated
  Index rotary;
  bool interleaved;
};

// Quarter turns a position, laid out as the angles are.
void fill_rates(double* rates, const Angles& angles, double theta, double scale, double slope, double intercept,
                double direction) {
  const double ratio = std::pow(theta, -2.0 / angles.rotary);
  double turns = 1 / kTau;
  for (Index pair = 0; pair < angles.rotary / 2; ++pair, turns *= ratio) {
    const double kept = std::clamp(turns * slope + intercept, 0.0, 1.0),
                 rate = direction * 4 * turns * (kept + (1 - kept) / scale);
    if (angles.interleaved) rates[2 * pair] = -rate, rates[2 * pair + 1] = rate;
    else rates[pair] = rate;
  }
}

// The whole quarter turns come off in double, so that a large position costs no accuracy.
void fill_angles(const Angles& angles, const double* rates, Index count, double position) {
  for (Index i = 0; i < count; i += kLanes) {
    Doubles quarters;
    std::memcpy(&quarters, rates + i, sizeof quarters);
    quarters *= position;
    quarters -= quarters + 0x1.8p54 - 0x1.8p54;  // the nearest whole turn
    const Doubles whole = quarters + 0x1.8p52 - 0x1.8p52;
    const Ints quadrant = __builtin_convertvector(whole, Ints);
    const Vec x = __builtin_convertvector((quarters - whole) * (kTau / 4), Vec), square = x * x;
    const Vec sine = fma(x * square, polynomial(square, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6), x);
    const Vec cosine = polynomial(square, 1.f / 40320, -1.f / 720, 1.f / 24, -0.5f, 1.f);
    const Ints odd = (quadrant & 1) != 0;
    store(angles.sin + i, (Vec)((Bits)(odd ? cosine : sine) ^ (Bits)(quadrant & 2) << 30));
    store(angles.cos + i, (Vec)((Bits)(odd ? sine : cosine) ^ (Bits)((quadrant + 1) & 2) << 30));
  }
}

// Both features of a pair are read before either is written, so `out` may be `x`.
template <class T> TW_INLINE void rotate_head(const T* x, T* out, Index size, const Angles angles) {
  const Index half = angles.rotary / 2;
  if (angles.interleaved) {
    for_each_vector(angles.rotary, [=](Index i, auto lanes) TW_LAMBDA {
      prefetch_ahead(x + i);
      const Vec value = load(x + i, lanes);
      store(out + i, fma(value, load(angles.cos + i), swap_pairs(value) * load(angles.sin + i)), lanes);
    });
  } else {
    for_each_vector(half, [=](Index i, auto lanes) TW_LAMBDA {
      prefetch_ahead(x + 2 * i);
      prefetch_ahead(out + 2 * i);
      const Vec a = load(x + i, lanes), b = load(x + half + i, lanes), cos = load(angles.cos + i),
                sin = load(angles.sin + i);
      store(out + i, fma(a, cos, -(b * sin)), lanes);
      store(out + half + i, fma(b, cos, a * sin), lanes);
    });
  }
  if (size > angles.rotary && out != x)
    std::memcpy(out + angles.rotary, x + angles.rotary, (size - angles.rotary) * sizeof(T));
}

void rotate_token(const Tensor& x, const Tensor& out, Index token, const Angles& angles) {
  with_float_type(x.dtype, [&]<class T>(T) {
    const T* source = x.as<T>() + token * x.stride(0);
    T* target = out.as<T>() + token * out.stride(0);
    for (Index head = 0; head < x.size(1); ++head) {
      rotate_head(source + head * x.stride(1), target + head * out.stride(1), x.size(2), angles);
    }
  });
}

void rope_at(Tensor q, Tensor k, Tensor q_out, Tensor k_out, Tensor positions, Index rotary, bool interleaved,
             double theta, double scale, double slope, double intercept, bool backwards) {
  if (!rotary) return;
  if (q_out.data != q.data) advise_huge_pages(q_out);
  if (k_out.data != k.data) advise_huge_pages(k_out);
  const Index count = round_up(interleaved ? rotary : rotary / 2, kLanes);
  parallel_for(q.size(0), (q.size(1) + k.size(1)) * q.size(2), [&](Index begin, Index end) {
    Buffer<double> rates(count);
    Buffer<float> table(2 * count);
    const Angles angles{table.data(), table.data() + count, rotary, interleaved};
    std::fill_n(rates.data(), count, 0.0);
    fill_rates(rates.data(), angles, theta, scale, slope, intercept, backwards ? -1 : 1);
    for (Index token = begin; token < end; ++token) {
      fill_angles(angles, rates.data(), count, static_cast<double>(index_at(positions, token)));
      rotate_token(q, q_out, token, angles);
      rotate_token(k, k_out, token, angles);
    }
  });
}

TW_EXPORT(rope_at);

}  // namespace
}  // namespace tw::TW_ISA
