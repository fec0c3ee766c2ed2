// Finding a row's cut: bisect the whole row until few tokens are in doubt, gather those, and bisect them to the end.
#pragma once

#include <optional>

#include "cpu_row.h"

namespace tw::TW_ISA::sampling {

// Turns a float's bits into an integer that sorts as it does, and back.
TW_INLINE int32_t ordered_bits(int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); }
TW_INLINE int64_t key_of(float value) { return ordered_bits(std::bit_cast<int32_t>(value)); }
TW_INLINE float value_of(int64_t key) { return std::bit_cast<float>(ordered_bits(static_cast<int32_t>(key))); }

struct Bracket {
  float low, high;  // the value that is sought is in [low, high)
  double above;     // the count or weight from `high` up
};

// Closes in on the highest value that has `goal` at or above it, until at most `few` values are left in the bracket.
// It counts the values, or sums their `weights`. `count` is whole vectors.
inline Bracket bisect(const float* values, const float* weights, Index count, double goal, float lowest, float highest,
                      Index few) {
  int64_t low = key_of(lowest), high = key_of(highest) + 1;
  Index from_low = count, from_high = 0;
  double above = 0;
  while (high - low > 1 && from_low - from_high > few) {
    const int64_t middle = low + (high - low) / 2;
    const Vec pivot = splat(value_of(middle));
    Ints counts{};
    double total = 0;
    if (weights) {
      total = sum_vectors(count, [&](Vec sum, Index i, auto lanes) TW_LAMBDA {
        const Ints reaches = load(values + i, lanes) >= pivot;
        counts -= reaches;
        return sum + (Vec)((Ints)load(weights + i, lanes) & reaches);
      });
    } else {
#pragma GCC unroll 4
      for (Index i = 0; i < count; i += kLanes) counts -= load(values + i) >= pivot;
    }
    Index found = 0;
    for (int lane = 0; lane < kLanes; ++lane) found += counts[lane];
    if (!weights) total = found;
    if (total >= goal) low = middle, from_low = found;
    else high = middle, from_high = found, above = total;
  }
  return {value_of(low), value_of(high), above};
}

class CutFinder {
 public:
  explicit CutFinder(const Row& row) : row_(row) {}

  Cut find(const Filters& filters) {
    if (!(filters.temperature > 0) || !row_.finite()) return {};
    Cut cut = filters.probabilities ? search<true>(filters) : search<false>(filters);
    if (filters.min_p > 0) {
      const float top = row_.top, min_p = filters.min_p;
      const float floor = filters.probabilities ? top * min_p : top + filters.temperature * std::log(min_p);
      if (floor > cut.value) cut = {floor, 0};
    }
    return cut;
  }

 private:
  static constexpr float kLowest = std::numeric_limits<float>::lowest();
  static constexpr Index kFew = 2048;  // gathering this many costs about as much as a pass over a long row

  // One allocation: glibc would hand three back to the system after each call, and their pages would fault again.
  struct Scratch {
    explicit Scratch(Index size)
        : memory(3 * size),
          values(memory.data()),
          weights(values + size),
          ids(reinterpret_cast<int32_t*>(weights + size)) {}
    Buffer<float> memory;
    float *const values, *const weights;
    int32_t* const ids;
  };

  template <bool kProbabilities> Cut search(const Filters& filters) {
    const bool by_count = filters.top_k > 0 && filters.top_k < row_.size, by_weight = filters.top_p < 1;
    if (!by_count && !by_weight) return {};
    if (!scratch_) scratch_.emplace(row_.padded);
    const float inverse = Row::inverse(filters.temperature);
    const double share = filters.top_p * (1 - 0x1p-23);  // with the slack that reference.py explains
    float *const values = scratch_->values, *const weights = scratch_->weights;
    const auto weigh = [&](const float* source, Index count, float floor) {
      return sum_vectors(count, [&](Vec sum, Index i, auto lanes) TW_LAMBDA {
        const Vec x = load(source + i, lanes), weight = x >= floor ? row_.weights<kProbabilities>(x, inverse) : Vec{};
        store(weights + i, weight, lanes);
        return sum + weight;
      });
    };

    float low;
    double goal;
    if (by_count) {
      low = kth_largest(filters.top_k);
      if (!by_weight) return {low, 0};
      const double whole = filters.joint ? weigh(row_.values.data(), row_.padded, kLowest) : 0;
      const double kept = weigh(values, padded_count(), low);
      goal = share * (filters.joint ? whole : kept);
    } else {
      // Bisecting the weights reads half as much. All under the floor has less than 1 - top_p of the total.
      const double total = weigh(row_.values.data(), row_.padded, kLowest);
      const float floor = std::min((1 - filters.top_p) * total / row_.size / 2, 0.5);
      goal = std::max(share * total, 0.5);
      const Bracket bracket = bisect(weights, weights, row_.padded, goal, floor, 1.f, kFew);
      count_ = 0;
      gather(weights, 0, row_.padded, bracket.low, bracket.high);
      if (!count_) return {};  // top_p is so near 1 that rounding left the goal out of reach
      pad_candidates();
      weigh(values, padded_count(), kLowest);
      low = *std::min_element(values, values + count_), goal -= bracket.above;
    }
    goal = std::max(goal, 1e-30);
    const Bracket bracket = bisect(values, weights, padded_count(), goal, low, row_.top, 0);
    if (filters.keeps_ties) return {bracket.low, 0};
    double total = bracket.above;
    for (Index i = count_; i--;) {
      if (values[i] == bracket.low && (total += weights[i]) >= goal) return {bracket.low, scratch_->ids[i]};
    }
    return {bracket.low, 0};
  }

  // Leaves all from there up among the candidates. It is no lower than the k-th largest of the groups' maxima.
  float kth_largest(Index k) {
    const bool sparse = 4 * k <= row_.groups;
    const float* bounds = (sparse ? row_.maxima : row_.values).data();
    const float floor = bisect(bounds, nullptr, sparse ? row_.groups : row_.padded, k, kLowest, row_.top, k + 32).low;
    count_ = 0;
    for (Index block = 0; block < row_.padded; block += kBlock) {
      if (lanes_of(load(&row_.maxima[block / kDepth]) >= floor))
        gather(row_.values.data(), block, block + kBlock, floor, kInfinity);
    }
    pad_candidates();
    return bisect(scratch_->values, nullptr, padded_count(), k, floor, row_.top, 0).low;
  }

  // Appends the tokens whose `keys` are in [low, high), by id.
  TW_INLINE void gather(const float* keys, Index begin, Index end, float low, float high) {
    float* const values = scratch_->values;
    int32_t* const ids = scratch_->ids;
    const float* const source = row_.values.data();
    Index count = count_;
    for (Index i = begin; i < end; i += 64) {
      uint64_t found = 0;
      for (Index j = 0; j < 64; j += kLanes) {
        const Vec x = load(keys + i + j);
        found |= uint64_t{lanes_of((x >= low) & (x < high))} << j;
      }
      for (; found; found &= found - 1) {
        const Index id = i + std::countr_zero(found);
        ids[count] = static_cast<int32_t>(id), values[count++] = source[id];
      }
    }
    count_ = count;
  }

  Index padded_count() const { return round_up(count_, kLanes); }
  void pad_candidates() { std::fill_n(scratch_->values + count_, padded_count() - count_, -kInfinity); }

  const Row& row_;
  std::optional<Scratch> scratch_;
  Index count_ = 0;
};

}  // namespace tw::TW_ISA::sampling
