// A row of logits in float32 scratch memory, and the draw from it.
#pragma once

#include <bit>
#include <cmath>

#include "_kernels/dropout/hash.h"
#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA::sampling {

// Each lane of a block of vectors is a group with a maximum of its own, which lets most passes skip most blocks.
constexpr Index kDepth = 16, kBlock = kDepth * kLanes;

// Bit i says whether lane i of a comparison holds.
TW_INLINE uint32_t lanes_of(Ints mask) {
#if defined(TW_MASKED_ACCESS)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(TW_ISA_avx2)
  return _mm256_movemask_ps((__m256)mask);
#else
  const Ints bits = mask & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// One row's values of `Options` in records.py.
struct Filters {
  float temperature;
  Index top_k;
  float top_p, min_p;
  bool probabilities = false, keeps_ties = false, joint = false;
};

// A row keeps what is above `value`, and what equals it from `id` on.
struct Cut {
  float value = -kInfinity;
  int32_t id = 0;

  TW_INLINE Vec apply(Vec x, Index first) const {
    const Ints dropped = (x < value) | ((x == value) & (lane_numbers() + static_cast<int32_t>(first) < id));
    return dropped ? splat(-kInfinity) : x;
  }
};

// The random bits of one draw, as in reference.py.
class Noise {
 public:
  Noise(const int64_t* seed, Index sequence, Index number) {
    const auto word = [](int64_t part, Index with) {
      const uint32_t whole = static_cast<uint32_t>(part) + dropout::mix(static_cast<uint32_t>((part >> 32) + 1));
      return dropout::mix(dropout::mix(whole) + static_cast<uint32_t>(with));
    };
    const uint32_t first = word(seed[0], sequence), second = word(seed[1], number);
    added_ = first + second, flipped_ = second ^ dropout::mix(first);
  }

  TW_INLINE Bits bits(Index first) const {
    return dropout::mix(dropout::mix((Bits)lane_numbers() + (static_cast<uint32_t>(first) + added_)) ^ flipped_);
  }

  static TW_INLINE Vec uniform(Bits bits) {
    return min((__builtin_convertvector(bits, Vec) + 0.5f) * 0x1p-32f, splat(0.99999994f));
  }

  static TW_INLINE Vec gumbel(Bits bits) {
    const Vec u = uniform(bits);
    return -log(u < 0.03125f ? polynomial(u, 0.25f, 0.333333343f, 0.5f, 1.f) * u : -log(1.f - u));
  }

  // No `gumbel` is over `margin` unless the top 30 of its bits are under this, since it is less than -log(u).
  static TW_INLINE Ints limit(Vec margin) {
    return __builtin_convertvector(exp_bounded(min(Vec{}, -margin)) * 0x1.01p30f, Ints) + 1;
  }
  static constexpr float kLargest = 23.f;

 private:
  uint32_t added_, flipped_;
};

class Row {
 public:
  explicit Row(Index vocabulary)
      : size(vocabulary),
        padded(round_up(vocabulary, kBlock)),
        groups(padded / kDepth),
        values(padded),
        maxima(groups) {}

  const Index size, padded, groups;
  Buffer<float> values;  // -inf for a token that cannot be drawn, and past the end
  Buffer<float> maxima;  // in which NaN counts as infinity
  float top;

  // Takes the row from `read(i, lanes)`.
  template <class Read> TW_INLINE void fill(Read read) {
    float *const target = values.data(), *const tops = maxima.data();
    const Index whole = size / kBlock * kBlock;
    for (Index block = 0; block < whole; block += kBlock) {
      Vec high = splat(-kInfinity);
      Ints spoiled{};
#pragma GCC unroll 4
      for (Index i = block; i < block + kBlock; i += kLanes) {
        const Vec x = read(i, Full{});
        store(target + i, x);
        high = max(high, x), spoiled |= x != x;
      }
      store(tops + block / kDepth, spoiled ? splat(kInfinity) : high);
    }
    if (whole < size) {
      std::fill(target + size, target + padded, -kInfinity);
      for_each_vector(size - whole,
                      [=](Index i, auto lanes) { store(target + whole + i, read(whole + i, lanes), lanes); });
      measure(whole);
    }
    find_top();
  }

  void bar(Index token) {
    if (token < 0 || token >= size) return;
    values[token] = -kInfinity;
    measure(token / kBlock * kBlock);
    find_top();
  }

  bool finite() const { return std::isfinite(top); }

  // The logarithm of `weights`.
  template <bool kProbabilities> TW_INLINE Vec gaps(Vec x, float inverse_temperature) const {
    if constexpr (kProbabilities) return log(weights<true>(x, 1.f));
    else return (x - top) * inverse_temperature;
  }

  // The probabilities over the top's.
  template <bool kProbabilities> TW_INLINE Vec weights(Vec x, float inverse_temperature) const {
    if constexpr (kProbabilities) return max(Vec{}, x) / top;
    else return exp_bounded((x - top) * inverse_temperature);
  }

  Index first_largest() const {
    Index i = 0;
    while (!lanes_of(load(&maxima[i / kDepth]) == top)) i += kBlock;
    for (;; i += kLanes) {
      if (const uint32_t found = lanes_of(ranked(load(&values[i])) == top)) return i + std::countr_zero(found);
    }
  }

  Index draw(const Filters& filters, Cut cut, const Noise& noise) const {
    if (!(filters.temperature > 0) || !finite()) return first_largest();
    return filters.probabilities ? race<true>(1.f, cut, noise) : race<false>(inverse(filters.temperature), cut, noise);
  }

  static float inverse(float temperature) {
    return temperature > 0 ? 1 / std::clamp(temperature, 1e-37f, 1e30f) : kInfinity;
  }

 private:
  static TW_INLINE Vec ranked(Vec x) { return x != x ? splat(kInfinity) : x; }

  void measure(Index block) {
    Vec high = splat(-kInfinity);
    for (Index i = block; i < block + kBlock; i += kLanes) high = max(high, ranked(load(&values[i])));
    store(&maxima[block / kDepth], high);
  }

  void find_top() {
    const auto higher = [](Vec a, Vec b) { return max(a, b); };
    const auto step = [&](Vec high, Index i, auto lanes) { return max(high, load(&maxima[i], lanes)); };
    top = reduce_max(fold_vectors(0, groups, splat(-kInfinity), step, higher));
  }

  // Only a token with bits that would put the best of its group in the lead pays for the logarithms.
  template <bool kProbabilities> Index race(float inverse_temperature, const Cut cut, const Noise noise) const {
    float best = -Noise::kLargest;
    Index winner = 0;
    for (Index block = 0; block < padded; block += kBlock) {
      const Vec high = load(&maxima[block / kDepth]);
      if (!lanes_of(high >= cut.value)) continue;
      const Vec margin = best - gaps<kProbabilities>(high, inverse_temperature);
      if (!lanes_of(margin < Noise::kLargest)) continue;
      const Ints limit = Noise::limit(margin);
      uint32_t hopeful = 0;
#pragma GCC unroll 4
      for (Index step = 0; step < kDepth; ++step) {
        hopeful |= uint32_t{lanes_of((Ints)(noise.bits(block + step * kLanes) >> 2) < limit) != 0} << step;
      }
      for (; hopeful; hopeful &= hopeful - 1) {
        const Index i = block + std::countr_zero(hopeful) * kLanes;
        const Vec x = cut.apply(load(&values[i]), i);
        if (!lanes_of(x > -kInfinity)) continue;
        const Vec scores = gaps<kProbabilities>(x, inverse_temperature) + Noise::gumbel(noise.bits(i));
        if (const float score = reduce_max(scores); score > best) {
          best = score, winner = i + std::countr_zero(lanes_of(scores == score));
        }
      }
    }
    return winner;
  }
};

}  // namespace tw::TW_ISA::sampling
