// Quantizing in groups, by the rule in group_scales.py. A task is a batch of a row's groups, one to a lane, so that
// their scales are worked out together. An even number of groups also ends on a whole byte.
#include <cfloat>

#include "element.h"
#include "lookup.h"

namespace tw::TW_ISA {
namespace {

enum Kind { kFloat, kInteger, kTable };
constexpr float kPlain = 0, kTowardPeak = 1, kCentred = 3;  // placements

constexpr float kErrorUnits = 0x1p20f, kLargestError = 16.f;
constexpr Index kErrorRun = 128;  // elements whose errors fit 32 bits
constexpr Index kChunk = 1024;
constexpr int kMostCandidates = 8;

struct Candidate {
  float divisor, placement, through_float16;
};

// From `_rule_arguments` in cpu_groups.py.
struct Rule {
  static constexpr std::string_view kLetters = "TTiiiirrrriiiri";

  explicit Rule(const Argument* a)
      : candidates(a[0].tensor.as<Candidate>()),
        candidate_count(a[0].tensor.size(0)),
        table(a[1].tensor.as<float>()),
        length(a[2].integer),
        symmetric(a[3].integer),
        kind(static_cast<Kind>(a[4].integer)),
        zero(a[5].integer),
        smallest(a[6].real),
        largest(a[7].real),
        next_up(a[8].real),
        ceiling(a[9].real),
        element(a[10].integer, a[11].integer, a[12].integer, a[13].real, a[14].integer) {}

  float lowest_code() const { return zero - (1 << (element.bits - 1)); }
  float highest_code() const { return lowest_code() + ((1 << element.bits) - 1); }

  const Candidate* candidates;
  Index candidate_count;
  const float* table;  // its 16 entries, then the 15 midpoints between them and a spare
  Index length;        // of a group
  bool symmetric;
  Kind kind;
  float zero, smallest, largest, next_up, ceiling;
  Element element;
};

// To the nearest even integer, for magnitudes below 2^22.
TW_INLINE Vec round_small(Vec value) { return value + 0x1.8p23f - 0x1.8p23f; }
TW_INLINE Vec finite_or_zero(Vec value) { return (Vec)((Ints)value & (abs(value) < kInfinity)); }

template <class T> TW_INLINE Vec rounded_to(Vec value) {
  T narrow[kLanes];
  store(static_cast<T*>(narrow), value);
  return load(static_cast<const T*>(narrow));
}

TW_INLINE uint32_t sum_of_lanes(Bits value) {
#pragma GCC unroll 4
  for (int left = kLanes; left > 1; left /= 2) value = alternate<0>(value, value) + alternate<1>(value, value);
  return value[0];
}

// The levels of each lane's group: the integers from `lowest` to `highest`, times `scale`.
struct Levels {
  Vec scale, zero, factor, lowest, highest;

  Levels() = default;
  TW_INLINE Levels(Vec scale, Vec zero, const Rule& rule) : scale(scale), zero(zero), factor(1.f / scale) {
    const Vec room = min(splat(256.f), abs(factor) * rule.ceiling), nearest = round_small(room);
    const Vec reach = nearest > room ? nearest - 1.f : nearest;
    lowest = max(rule.lowest_code() - zero, -reach);
    highest = min(rule.highest_code() - zero, reach);
  }

  // One group's, in every lane.
  TW_INLINE Levels of(Index group) const {
    Levels one;
    one.scale = splat(scale[group]), one.zero = splat(zero[group]), one.factor = splat(factor[group]);
    one.lowest = splat(lowest[group]), one.highest = splat(highest[group]);
    return one;
  }

  TW_INLINE Vec nearest(Vec value) const { return round_small(min(highest, max(lowest, value * factor))); }
};

template <class T> TW_INLINE Vec rounded_up(Vec step, const Rule& rule) {
  step = min(splat(rule.largest), max(splat(rule.smallest), step));
  const Vec nearest = rounded_to<T>(step);
  return nearest >= step ? nearest : rounded_to<T>(nearest + max(splat(rule.smallest), nearest * rule.next_up));
}

// For groups that reach this far `above` and `below` zero.
template <class T> TW_INLINE Levels place(const Candidate& candidate, Vec above, Vec below, const Rule& rule) {
  if (candidate.placement == kCentred) {
    const Vec step = rounded_up<T>(above / candidate.divisor + below / candidate.divisor, rule);
    const Vec zero = round_small((below - above) / step * 0.5f + (rule.zero - 0.5f));
    return {step, min(splat(rule.highest_code()), max(splat(rule.lowest_code()), zero)), rule};
  }
  Vec step = max(above, below) / candidate.divisor;
  if (candidate.through_float16) {
    const Vec rounded = rounded_to<Half>(step);
    step = ((rounded > 0.f) & (rounded < kInfinity)) ? rounded : step;
  }
  step = rounded_up<T>(step, rule);
  const Vec zero = splat(rule.zero);
  const Ints mirrored = candidate.placement == kPlain        ? Ints{}
                        : candidate.placement == kTowardPeak ? above > below
                                                             : above <= below;
  return rule.symmetric ? Levels(mirrored ? -step : step, zero, rule)
                        : Levels(step, mirrored ? zero - 1.f : zero, rule);
}

// Up to kLanes groups of a row.
template <class T> struct Batch {
  const T* values;
  Index row, column, count, groups;
  Index first_group;  // among all the tensor's
  Vec above{}, below{};
  Ints has_nan{};

  TW_INLINE Index length_of(Index group, const Rule& rule) const {
    return std::min(rule.length, count - group * rule.length);
  }

  TW_INLINE void measure(const Rule& rule) {
    float most[kLanes] = {}, least[kLanes] = {}, nans[kLanes] = {};
    for (Index group = 0; group < groups; ++group) {
      const T* source = values + group * rule.length;
      Vec high{}, low{};
      Ints nan{};
      for_each_vector(length_of(group, rule), [&, source](Index i, auto lanes) TW_LAMBDA {
        prefetch_ahead(source + i);
        const Vec value = load(source + i, lanes), finite = finite_or_zero(value);
        high = max(high, finite), low = min(low, finite), nan |= value != value;
      });
      most[group] = reduce_max(high), least[group] = reduce_max(-low), nans[group] = reduce_max(to_floats(nan & 1));
    }
    above = abs(load(most)), below = abs(load(least)), has_nan = load(nans) > 0.f;
  }

  TW_INLINE Levels choose(const Rule& rule) const {
    if (rule.kind == kTable) return {max(above, below), Vec{}, rule};
    Levels tried[kMostCandidates];
    for (Index i = 0; i < rule.candidate_count; ++i) tried[i] = place<T>(rule.candidates[i], above, below, rule);
    if (rule.candidate_count == 1) return tried[0];
    float scales[kLanes], zeros[kLanes];
    store(scales, tried[0].scale), store(zeros, tried[0].zero);
    for (Index group = 0; group < groups; ++group) {
      const Levels& best = tried[best_for(group, tried, rule)];
      scales[group] = best.scale[group], zeros[group] = best.zero[group];
    }
    return {load(scales), load(zeros), rule};
  }

  TW_INLINE Index best_for(Index group, const Levels* tried, const Rule& rule) const {
    const Vec unit = abs(splat(tried[0].factor[group]));
    uint64_t errors[kMostCandidates] = {};
    for (Index done = 0, length = length_of(group, rule); done < length; done += kErrorRun) {
      const Index run = std::min(kErrorRun, length - done), vectors = ceil_div(run, kLanes);
      const T* source = values + group * rule.length + done;
      Vec finite[kErrorRun / kLanes];
      for_each_vector(run, [&, source](Index i, auto lanes)
                               TW_LAMBDA { finite[i / kLanes] = finite_or_zero(load(source + i, lanes)); });
      for (Index candidate = 0; candidate < rule.candidate_count; ++candidate) {
        const Levels levels = tried[candidate].of(group);
        Bits sum{};
        for (Index i = 0; i < vectors; ++i) {
          const Vec error = (levels.nearest(finite[i]) * levels.scale - finite[i]) * unit;
          sum += (Bits) __builtin_convertvector(min(splat(kLargestError), error * error) * kErrorUnits, Ints);
        }
        errors[candidate] += sum_of_lanes(sum);
      }
    }
    return std::min_element(errors, errors + rule.candidate_count) - errors;
  }

  // Fills `results` with what `convert(values, their group's levels)` gives for `length` elements from `first`. It may
  // write a vector past them.
  template <class Convert>
  TW_INLINE void convert_chunk(Index first, Index length, const Levels& chosen, const Rule& rule, float* results,
                               Convert convert) const {
    for (Index group = first / rule.length, done = 0; done < length; ++group) {
      const Index run = std::min(length, (group + 1) * rule.length - first) - done;
      for_each_vector(
          run, [=, levels = chosen.of(group), source = values + first + done, target = results + done](
                   Index i, auto lanes) TW_LAMBDA { store(target + i, convert(load(source + i, lanes), levels)); });
      done += run;
    }
  }
};

template <class T, class Body> void for_each_batch(const Tensor& x, const Rule& rule, Body body) {
  const Index width = x.size(-1), groups = ceil_div(width, rule.length), batches = ceil_div(groups, kLanes);
  parallel_for(x.rows() * batches, std::min(width, kLanes * rule.length), [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index row = task / batches, group = task % batches * kLanes, column = group * rule.length;
      Batch<T> batch{.values = x.row<T>(row) + column,
                     .row = row,
                     .column = column,
                     .count = std::min(width - column, kLanes * rule.length),
                     .groups = std::min<Index>(groups - group, kLanes),
                     .first_group = row * groups + group};
      batch.measure(rule);
      body(batch, batch.choose(rule));
    }
  });
}

// Finds the entry of a table that is nearest to a value, in four halvings.
class TableSearch {
 public:
  TW_INLINE explicit TableSearch(const Rule& rule) : midpoints_(rule.table + 16) {}

  TW_INLINE Bits operator()(Vec value, const Levels& levels) const {
    const Vec scaled = value * min(splat(1.f / FLT_MIN), levels.factor);
    Bits code{};
#pragma GCC unroll 4
    for (uint32_t half = 8; half; half /= 2) code += (Bits)(scaled > midpoints_[code + (half - 1)]) & half;
    return code;
  }

 private:
  FloatTable midpoints_;
};

// Leaves each code in the low byte of a word.
template <class T>
TW_INLINE void encode_chunk(const Batch<T>& batch, Index first, Index length, const Levels& chosen, const Rule& rule,
                            float* words) {
  const auto with = [&](auto encode) TW_LAMBDA { batch.convert_chunk(first, length, chosen, rule, words, encode); };
  if (rule.kind == kFloat) {
    with([element = rule.element](Vec value, const Levels& levels)
             TW_LAMBDA { return (Vec)element.encode(value / levels.scale); });
  } else if (rule.kind == kTable) {
    with([search = TableSearch(rule)](Vec value, const Levels& levels)
             TW_LAMBDA { return (Vec)search(value, levels); });
  } else {
    with([](Vec value, const Levels& levels) TW_LAMBDA {
      const Vec level = levels.nearest(value);
      return level == level ? level + levels.zero + 0x1.8p23f : Vec{};
    });
  }
}

template <class T>
void quantize_batch(const Batch<T>& batch, Levels chosen, const Rule& rule, bool high_first, const Tensor& data,
                    const Tensor& scales, const Tensor& zero_points) {
  if (rule.kind != kFloat) {
    chosen.scale = batch.has_nan ? splat(kNaN) : chosen.scale;
    chosen.factor = batch.has_nan ? splat(kNaN) : chosen.factor;
    chosen.zero = batch.has_nan ? Vec{} : chosen.zero;
  }
  const Partial groups{static_cast<int>(batch.groups)};
  if (rule.kind == kTable) store(scales.as<float>() + batch.first_group, chosen.scale, groups);
  else store(scales.as<T>() + batch.first_group, chosen.scale, groups);
  if (zero_points) {
    const Bits zeros = (Bits)(chosen.zero + 0x1.8p23f);
    const Bytes bytes = low_bytes(zeros, zeros, zeros, zeros);
    std::memcpy(zero_points.as<int8_t>() + batch.first_group, &bytes, batch.groups);
  }

  const int bits = rule.element.bits;
  alignas(64) float words[kChunk + 8 * kLanes];
  alignas(64) uint8_t codes[kChunk + 2 * kVectorBytes], stream[kChunk + 2 * kVectorBytes];
  for (Index first = 0; first < batch.count; first += kChunk) {
    const Index length = std::min(kChunk, batch.count - first), bytes = ceil_div(length * bits, 8);
    encode_chunk(batch, first, length, chosen, rule, words);
    std::memset(words + length, 0, 8 * kVectorBytes);
    for (Index i = 0; i < round_up(length, 8 * kLanes); i += 4 * kLanes) {
      const auto part = [&](int number) TW_LAMBDA { return read_bytes<Bits>(words + i + number * kLanes); };
      write_bytes(codes + i, low_bytes(part(0), part(1), part(2), part(3)));
    }
    if (bits == 4) pack_codes(codes, length, bits, stream);
    for (Index i = 0; high_first && i < bytes; i += kVectorBytes) {
      const Bytes pairs = read_bytes<Bytes>(stream + i);
      write_bytes(stream + i, pairs << 4 | pairs >> 4);
    }
    std::memcpy(data.row<uint8_t>(batch.row) + (batch.column + first) * bits / 8, bits == 4 ? stream : codes, bytes);
  }
}

template <class T> void round_batch(const Batch<T>& batch, const Levels& chosen, const Rule& rule, T* target) {
  alignas(64) float values[kChunk + 2 * kLanes];
  alignas(64) T narrow[kChunk];
  for (Index first = 0; first < batch.count; first += kChunk) {
    const Index length = std::min(kChunk, batch.count - first);
    const auto with = [&](auto round) TW_LAMBDA { batch.convert_chunk(first, length, chosen, rule, values, round); };
    if (rule.kind == kFloat) {
      with([element = rule.element](Vec value, const Levels& levels)
               TW_LAMBDA { return element.round(value / levels.scale) * levels.scale; });
    } else if (rule.kind == kTable) {
      with([search = TableSearch(rule), table = FloatTable(rule.table)](Vec value, const Levels& levels)
               TW_LAMBDA { return value == value ? table[search(value, levels)] * levels.scale : value; });
    } else {
      with([](Vec value, const Levels& levels) TW_LAMBDA { return levels.nearest(value) * levels.scale; });
    }
    std::memset(values + length, 0, 2 * kVectorBytes);
    for (Index i = 0; i < length; i += 2 * kLanes) store_pair(narrow + i, load(values + i), load(values + i + kLanes));
    std::memcpy(target + first, narrow, length * sizeof(T));
  }
}

void quantize_groups(Tensor x, Tensor data, Tensor scales, Tensor zero_points, bool high_first, const Rule& rule) {
  advise_huge_pages(data);
  with_float_type(x.dtype, [&]<class T>(T) {
    for_each_batch<T>(x, rule, [&](const Batch<T>& batch, const Levels& chosen) {
      quantize_batch(batch, chosen, rule, high_first, data, scales, zero_points);
    });
  });
}

void fake_quantize_groups(Tensor x, Tensor rounded, const Rule& rule) {
  advise_huge_pages(rounded);
  with_float_type(x.dtype, [&]<class T>(T) {
    for_each_batch<T>(x, rule, [&](const Batch<T>& batch, const Levels& chosen) {
      round_batch(batch, chosen, rule, rounded.as<T>() + batch.row * x.size(-1) + batch.column);
    });
  });
}

}  // namespace

TW_EXPORT(quantize_groups);
TW_EXPORT(fake_quantize_groups);

}  // namespace tw::TW_ISA
