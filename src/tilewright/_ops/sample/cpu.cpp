// Draws, the step between two tokens, a row's distribution, and speculative sampling. A row is one thread's work.
#include "cpu_cuts.h"

namespace tw::TW_ISA {
namespace {

using namespace sampling;

// `Options` in records.py.
struct Options {
  static constexpr std::string_view kLetters = "TTTTrirrriii";
  explicit Options(const Argument* a)
      : temperatures(a[0].tensor),
        top_ks(a[1].tensor),
        top_ps(a[2].tensor),
        min_ps(a[3].tensor),
        softcap(a[8].real),
        shared{float(a[4].real),  a[5].integer,       float(a[6].real),  float(a[7].real),
               a[9].integer != 0, a[10].integer != 0, a[11].integer != 0} {}

  Filters of(Index row) const {
    Filters filters = shared;
    if (temperatures) filters.temperature = temperatures.as<float>()[row];
    if (top_ks) filters.top_k = index_at(top_ks, row);
    if (top_ps) filters.top_p = top_ps.as<float>()[row];
    if (min_ps) filters.min_p = min_ps.as<float>()[row];
    return filters;
  }

  Tensor temperatures, top_ks, top_ps, min_ps;
  float softcap;
  Filters shared;
};

TW_INLINE Vec without_zeros(Vec weights) { return weights <= 0.f ? splat(-kInfinity) : weights; }

void read_row(Row& row, const Tensor& logits, Index index, float softcap = 0, bool probabilities = false) {
  with_float_type(logits.dtype, [&]<class T>(T) {
    const T* x = logits.row<T>(index);
    if (!softcap && !probabilities) return row.fill([=](Index i, auto lanes) TW_LAMBDA { return load(x + i, lanes); });
    row.fill([=](Index i, auto lanes) TW_LAMBDA {
      const Vec value = softcap ? tanh(load(x + i, lanes) / softcap) * softcap : load(x + i, lanes);
      return probabilities ? without_zeros(value) : value;
    });
  });
}

// Few tokens have been seen, so few vectors pay for the division.
void read_penalised(Row& row, const Tensor& logits, Index index, const uint8_t* seen, float penalty) {
  with_float_type(logits.dtype, [&]<class T>(T) {
    row.fill([=, x = logits.row<T>(index)]<class Lanes>(Index i, Lanes lanes) TW_LAMBDA {
      uint64_t flags[2] = {};
      if constexpr (std::is_same_v<Lanes, Full>) std::memcpy(flags, seen + i, kLanes);
      else std::memcpy(flags, seen + i, lanes.count);
      const Vec value = load(x + i, lanes);
      if (!(flags[0] | flags[1])) [[likely]]
        return value;
      typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
      const Ints repeated = __builtin_convertvector(read_bytes<Bytes>(flags), Ints);
      return repeated != 0 ? (value < 0.f ? value * penalty : value / penalty) : value;
    });
  });
}

// Seeds that are shared need the draw's place to tell them apart.
Noise noise_of(const Tensor& seeds, Index draw, Index number = 0) {
  return {seeds.row<int64_t>(draw), seeds.ndim == 1 ? draw : 0, number};
}

void draw_tokens(Tensor logits, Tensor seeds, Tensor sources, Tensor tokens, Tensor finite, Options options) {
  const Index rows = logits.size(0), vocabulary = logits.size(1), draws = tokens.size(0);
  for (Index draw = 0; sources && draw < draws; ++draw) {
    if (const Index source = index_at(sources, draw); source < 0 || source >= rows)
      fail_index("draw_tokens: indices must be between 0 and %lld; got %lld", rows - 1LL, source + 0LL);
  }
  parallel_for(draws, vocabulary, [&](Index begin, Index end) {
    Row row(vocabulary);
    CutFinder finder(row);
    Cut cut;
    for (Index draw = begin, held = -1; draw < end; ++draw) {
      const Index source = sources ? std::clamp<Index>(index_at(sources, draw), 0, rows - 1) : draw;
      const Filters filters = options.of(source);
      if (std::exchange(held, source) != source) {
        read_row(row, logits, source, options.softcap, filters.probabilities);
        if (seeds) cut = finder.find(filters);
      }
      tokens.as<int64_t>()[draw] = seeds ? row.draw(filters, cut, noise_of(seeds, draw)) : row.first_largest();
      finite.as<bool>()[draw] = row.finite();
    }
  });
}

void next_tokens(Tensor logits, Tensor tokens, Tensor positions, Tensor lengths, Tensor slots, Tensor replies,
                 Tensor counts, Tensor minimums, Tensor limits, Tensor end_tokens, Tensor seed, Tensor seen,
                 Tensor scores, float penalty, float temperature, Index top_k, float top_p, float min_p) {
  const Index rows = logits.size(0), vocabulary = logits.size(1), sequences = counts.size(0);
  const int64_t *first_end = end_tokens.as<int64_t>(), *last_end = first_end + end_tokens.size(0);
  const Filters filters{temperature, top_k, top_p, min_p};
  Buffer<Index> live(rows);
  Index live_rows = 0;
  for (Index b = 0; b < rows; ++b) {
    if (lengths.as<int32_t>()[b] < 0) continue;
    const Index slot = slots.as<int32_t>()[b];
    if (slot < 0 || slot >= sequences)
      fail_index("next_tokens: slots must be between 0 and %lld; got %lld", sequences - 1LL, slot + 0LL);
    if (const int count = counts.as<int32_t>()[slot]; count < 0)
      fail_index("next_tokens: counts must be at least 0; got %d", count);
    live[live_rows++] = b;
  }
  parallel_for(live_rows, vocabulary, [&](Index begin, Index end) {
    Row row(vocabulary);
    CutFinder finder(row);
    for (Index place = begin; place < end; ++place) {
      const Index b = live[place], slot = slots.as<int32_t>()[b], count = counts.as<int32_t>()[slot];
      uint8_t* const repeated = seen.numel() ? seen.row<uint8_t>(slot) : nullptr;
      if (repeated) read_penalised(row, logits, b, repeated, penalty);
      else read_row(row, logits, b);
      if (count < minimums.as<int32_t>()[slot]) std::for_each(first_end, last_end, [&](Index end) { row.bar(end); });
      const Cut cut = finder.find(filters);
      const Index token = row.draw(filters, cut, Noise(seed.as<int64_t>(), slot, count));
      if (scores.numel()) {
        const float divisor = temperature ? temperature : 1.f, *values = row.values.data();
        for_each_vector(vocabulary, [=, target = scores.row<float>(b)](Index i, auto lanes) TW_LAMBDA {
          store(target + i, cut.apply(load(values + i), i) / divisor, lanes);
        });
      }
      if (repeated) repeated[token] = 1;
      replies.row<int64_t>(slot)[count % replies.size(1)] = tokens.as<int64_t>()[b] = token;
      counts.as<int32_t>()[slot] = static_cast<int32_t>(count + 1);
      ++positions.as<uint32_t>()[b];
      const bool ended = count + 1 >= limits.as<int32_t>()[slot] || std::find(first_end, last_end, token) != last_end;
      lengths.as<uint32_t>()[b] = ended ? -1u : lengths.as<uint32_t>()[b] + 1;
    }
  });
}

enum class Form { probabilities, logarithms, logits };

template <bool kProbabilities>
void describe(const Row& row, Index b, float temperature, Cut cut, Form form, const Tensor& tokens, const Tensor& out,
              float& log_total, float& entropy) {
  const float inverse = Row::inverse(temperature), *values = row.values.data();
  double total = 0, moment = 0;
  for (Index block = 0; block < row.padded; block += kBlock) {
    if (!lanes_of(load(&row.maxima[block / kDepth]) >= cut.value)) continue;
    Vec totals{}, moments{};
    for (Index i = block; i < block + kBlock; i += kLanes) {
      const Vec x = cut.apply(load(values + i), i), weights = row.weights<kProbabilities>(x, inverse);
      totals += weights;
      moments += weights == 0.f ? Vec{} : weights * row.gaps<kProbabilities>(x, inverse);
    }
    total += reduce_sum(totals), moment += reduce_sum(moments);
  }
  if (!row.finite()) total = kNaN;
  const double logarithm = std::log(total);
  log_total = logarithm + (kProbabilities ? std::log(double{row.top}) : double{row.top} / temperature);
  entropy = logarithm - moment / total;
  const auto in_form = [&, scale = float(1 / total), shift = float(logarithm)](Vec x) TW_LAMBDA {
    if (form == Form::probabilities) return row.weights<kProbabilities>(x, inverse) * scale;
    return form == Form::logarithms ? row.gaps<kProbabilities>(x, inverse) - shift : x;
  };
  with_float_type(out.dtype, [&]<class T>(T) {
    T* target = out.row<T>(b);
    for (Index i = 0; tokens && i < out.size(1); ++i) {
      const Index id = index_at(tokens, b * out.size(1) + i);
      store_one(target + i, id >= 0 && id < row.size ? in_form(cut.apply(splat(values[id]), id))[0] : kNaN);
    }
    for_each_vector(tokens ? 0 : row.size, [=](Index i, auto lanes) TW_LAMBDA {
      store(target + i, in_form(cut.apply(load(values + i), i)), lanes);
    });
  });
}

void distribution(Tensor logits, Tensor tokens, Tensor out, Tensor log_totals, Tensor entropies, Index form,
                  Options options) {
  advise_huge_pages(out);
  parallel_for(logits.size(0), logits.size(1), [&](Index begin, Index end) {
    Row row(logits.size(1));
    CutFinder finder(row);
    for (Index b = begin; b < end; ++b) {
      const Filters filters = options.of(b);
      read_row(row, logits, b, options.softcap, filters.probabilities);
      (filters.probabilities ? describe<true> : describe<false>)(row, b, filters.temperature, finder.find(filters),
                                                                 static_cast<Form>(form), tokens, out,
                                                                 log_totals.as<float>()[b], entropies.as<float>()[b]);
    }
  });
}

float probability_at(const Tensor& probabilities, Index row, Index token) {
  float value;
  with_float_type(probabilities.dtype, [&]<class T>(T) { value = load_one(probabilities.row<T>(row) + token); });
  return value;
}

void verify_drafts(Tensor target, Tensor draft, Tensor tokens, Tensor seeds, Tensor chain, Tensor passed,
                   Tensor emitted) {
  const Index length = draft.size(1), vocabulary = draft.size(2);
  parallel_for(draft.size(0), vocabulary, [&](Index begin, Index end) {
    Row row(vocabulary), offered(vocabulary);
    for (Index b = begin; b < end; ++b) {
      int32_t* const standing = chain.row<int32_t>(b);
      const Noise noise = noise_of(seeds, b, 1);
      Index stop = length, count = 0;
      for (Index place = 0; place < length; ++place) {
        const Index id = index_at(tokens, b * length + place);
        const bool passes = id >= 0 && id < vocabulary &&
                            Noise::uniform(noise.bits(place))[0] * probability_at(draft, b * length + place, id) <
                                probability_at(target, b * (length + 1) + place, id);
        count += passes, standing[place] = static_cast<int32_t>(id);
        if (!passes) stop = std::min(stop, place);
      }
      const Index failed = stop < length ? index_at(tokens, b * length + stop) : -1;
      const bool drafted = failed >= 0 && failed < vocabulary;
      if (drafted) {
        read_row(row, target, b * (length + 1) + stop);
        read_row(offered, draft, b * length + stop);
        row.fill([wanted = row.values.data(), less = offered.values.data()](Index i, auto lanes)
                     TW_LAMBDA { return without_zeros(load(wanted + i, lanes) - load(less + i, lanes)); });
      }
      if (!drafted || row.top == -kInfinity) read_row(row, target, b * (length + 1) + stop, 0, true);
      standing[stop] = static_cast<int32_t>(row.draw({1.f, 0, 1.f, 0.f, true}, {}, noise_of(seeds, b)));
      std::fill(standing + stop + 1, standing + length + 1, -1);
      passed.as<int32_t>()[b] = static_cast<int32_t>(count), emitted.as<int32_t>()[b] = static_cast<int32_t>(stop);
    }
  });
}

TW_EXPORT(draw_tokens);
TW_EXPORT(next_tokens);
TW_EXPORT(distribution);
TW_EXPORT(verify_drafts);

}  // namespace
}  // namespace tw::TW_ISA
