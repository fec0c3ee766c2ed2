// The norms of q and k, RoPE, the append and attention, as one parallel loop. A task is one split of one key head's
// tokens. It makes its own queries; the last split appends the new token; and whichever ends last joins them all.
#pragma once

#include <atomic>

#include "_kernels/simd/gemm.h"
#include "_kernels/simd/reduce_four.h"
#include "cpu_rows.h"

namespace tw::TW_ISA::decoding {

constexpr Index kSplitTokens = 128;            // fixed, so that no sum depends on the thread count
constexpr int kQueries = kLanes == 8 ? 2 : 4;  // at a time

template <class T> class AttentionPass {
 public:
  AttentionPass(const Attention& attention, std::span<const Row> rows, const Values& qkv, const Values& out, Room& room)
      : a_(attention), rows_(rows), qkv_(qkv), out_(out), unfinished_(rows.size() * a_.kv_heads) {
    for (Index unit = 0; unit < std::ssize(unfinished_); ++unit) {
      const Index splits = ceil_div(a_.tokens_seen(rows[unit / a_.kv_heads].length), kSplitTokens);
      unfinished_[unit].store(splits, std::memory_order_relaxed);
      for (Index split = 0; split < splits; ++split) tasks_.push_back({unit, split, splits});
    }
    partials_ = room.floats(tasks_.size() * group_, pitch_);
  }

  void run() {
    const Index count = tasks_.size(), runs = std::min<Index>(count, 8 * thread_count());
    parallel_tasks(runs, [&](Index run) {
      for (Index task = count * run / runs; task < count * (run + 1) / runs; ++task) attend(task);
    });
  }

 private:
  struct Task {
    Index unit, split, splits;  // a unit is one key head of one row
  };

  // Some tokens of a unit's cache.
  struct Tokens {
    const T *keys, *values;
    Index count, starts[kSplitTokens];  // the last is repeated up to a multiple of 4
  };

  void normalize_and_turn(const float* head, const Step& norm, const float* cos, const float* sin, float* x) const {
    take(norm, head, a_.head_dim, x, DType::f32);
    const Index half = a_.rotates ? a_.cos.size(1) : 0;
    if (a_.interleaved) return turn_neighbours(x, half, cos, sin);
    for_each_vector(half, [=](Index i, auto lanes) TW_LAMBDA {
      const Vec first = load(x + i, lanes), second = load(x + half + i, lanes), c = load(cos + i, lanes),
                s = load(sin + i, lanes);
      store(x + i, fma(first, c, -second * s), lanes);
      store(x + half + i, fma(second, c, first * s), lanes);
    });
  }

  static void turn_neighbours(float* x, Index pairs, const float* cos, const float* sin) {
    for_each_vector(2 * pairs, [=](Index i, auto lanes) TW_LAMBDA {
      const Partial angles{static_cast<int>(std::min<Index>(kLanes, 2 * pairs - i) / 2)};
      const Vec own = load(x + i, lanes), c = load(cos + i / 2, angles), s = load(sin + i / 2, angles);
      const Vec cosines = interleave<1, kLanes, false>(c, c), sines = interleave<1, kLanes, false>(-s, s);
      store(x + i, fma(own, cosines, swap_pairs(own) * sines), lanes);
    });
  }

  void attend(Index task) {
    const auto [unit, split, splits] = tasks_[task];
    const Index number = unit / a_.kv_heads, kv_head = unit % a_.kv_heads, dim = a_.head_dim;
    const Row& row = rows_[number];
    const Index cache = (row.slot * a_.kv_heads + kv_head) * a_.capacity * dim;
    T *keys = a_.keys.as<T>() + cache, *values = a_.values.as<T>() + cache;

    const Index first = row.length + 1 - a_.tokens_seen(row.length) + split * kSplitTokens;
    Tokens tokens;
    tokens.keys = keys, tokens.values = values, tokens.count = std::min(kSplitTokens, row.length + 1 - first);
    for (Index i = 0, place = first % a_.capacity; i < round_up(tokens.count, 4); ++i) {
      tokens.starts[i] = place * dim;
      if (i + 1 < tokens.count && ++place == a_.capacity) place = 0;
    }
    for (Index byte = 0; byte < kAhead; byte += 64) prefetch(keys + tokens.starts[0], byte);

    alignas(64) float cos[kMostHeadDim / 2], sin[kMostHeadDim / 2], queries[kQueries][kMostHeadDim];
    if (a_.rotates) {
      convert(item_address(a_.cos, row.position), a_.cos.dtype, a_.cos.size(1), 1, cos, DType::f32);
      convert(item_address(a_.sin, row.position), a_.sin.dtype, a_.sin.size(1), 1, sin, DType::f32);
    }
    const float* heads = qkv_.floats(number) + kv_head * group_ * a_.query_pitch;
    if (split == splits - 1) {
      const Index start = tokens.starts[tokens.count - 1];
      const float* key = qkv_.floats(number) + a_.heads * a_.query_pitch + kv_head * dim;
      normalize_and_turn(key, a_.k_norm, cos, sin, queries[0]);
      convert(queries[0], DType::f32, dim, 1, keys + start, out_.dtype);
      convert(key + a_.kv_heads * dim, DType::f32, dim, 1, values + start, out_.dtype);
    }
    for (Index query = 0; query < group_; query += kQueries) {
      with_count<kQueries>(group_ - query, [&]<int Queries>() {
        for (int i = 0; i < Queries; ++i)
          normalize_and_turn(heads + (query + i) * a_.query_pitch, a_.q_norm, cos, sin, queries[i]);
        alignas(64) float weights[kQueries][kSplitTokens];
        float* partials = partials_.floats(task * group_ + query);
        score<Queries>(queries, tokens, weights);
        for (int i = 0; i < Queries; ++i) weigh(weights[i], tokens.count, partials + i * pitch_);
        sum_values<Queries>(weights, tokens, partials);
      });
    }
    if (splits == 1 || unfinished_[unit].fetch_sub(1, std::memory_order_acq_rel) == 1) {
      for (Index query = 0; query < group_; ++query)
        join((task - split) * group_ + query, splits, sink(kv_head * group_ + query),
             a_.gated ? heads + query * a_.query_pitch + dim : nullptr,
             static_cast<T*>(out_.at(number, (kv_head * group_ + query) * dim)));
    }
  }

  static constexpr Index kAhead = 2048;
  static TW_INLINE void prefetch(const T* place, Index bytes) {
    __builtin_prefetch(reinterpret_cast<const char*>(place) + bytes);
  }

  // The values are fetched meanwhile.
  template <int Queries>
  __attribute__((noinline)) void score(const float (*queries)[kMostHeadDim], const Tokens& tokens,
                                       float (*scores)[kSplitTokens]) const {
    const T *keys = tokens.keys, *values = tokens.values;
    for (Index token = 0; token < tokens.count; token += 4) {
      Vec sums[Queries][4] = {};
      for_each_vector(a_.head_dim, [&](Index i, auto lanes) TW_LAMBDA {
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) {
          const Index at = tokens.starts[token + j] + i;
          prefetch(keys + at, kAhead), prefetch(values + at, 0);
          const Vec key = load(keys + at, lanes);
#pragma GCC unroll 4
          for (int query = 0; query < Queries; ++query)
            sums[query][j] = fma(load(queries[query] + i, lanes), key, sums[query][j]);
        }
      });
#pragma GCC unroll 4
      for (int query = 0; query < Queries; ++query)
        write_bytes(scores[query] + token, reduce_four(sums[query]) * a_.scale);
    }
  }

  // Turns scores into weights. Their largest and the weights' sum go to the end of `partial`.
  void weigh(float* scores, Index count, float* partial) const {
    if (const float cap = a_.softcap) {
      for_each_vector(count, [=](Index i, auto lanes)
                                 TW_LAMBDA { store(scores + i, tanh(load(scores + i, lanes) / cap) * cap, lanes); });
    }
    std::fill(scores + count, scores + round_up(count, kLanes), -kInfinity);
    Vec highest = splat(-kInfinity), total{};
    for (Index i = 0; i < count; i += kLanes) highest = max(load(scores + i), highest);
    const float largest = reduce_max(highest);
    for (Index i = 0; i < count; i += kLanes) {
      const Vec weights = exp_bounded(load(scores + i) - largest);
      store(scores + i, weights);
      total += weights;
    }
    partial[pitch_ - 2] = largest, partial[pitch_ - 1] = reduce_sum(total);
  }

  template <int Queries>
  __attribute__((noinline)) void sum_values(const float (*weights)[kSplitTokens], const Tokens& tokens,
                                            float* partials) const {
    const auto sum = [&]<int Vectors>(Index first, auto lanes) TW_LAMBDA {
      Tile<Queries, Vectors> tile{};
      for (Index token = 0; token < tokens.count; ++token) {
        const T* value = tokens.values + tokens.starts[token] + first;
#pragma GCC unroll 4
        for (int vector = 0; vector < Vectors; ++vector) {
          const Vec part = load(value + vector * kLanes, lanes);
#pragma GCC unroll 4
          for (int query = 0; query < Queries; ++query)
            tile.sums[query][vector] = fma(splat(weights[query][token]), part, tile.sums[query][vector]);
        }
      }
      tile.for_each([&](int query, int i, Vec total)
                        TW_LAMBDA { store(partials + query * pitch_ + first + i, total); });
    };
    Index i = 0;
    for (; i + 4 * kLanes <= a_.head_dim; i += 4 * kLanes) sum.template operator()<4>(i, Full{});
    for (; i + kLanes <= a_.head_dim; i += kLanes) sum.template operator()<1>(i, Full{});
    if (i < a_.head_dim) sum.template operator()<1>(i, Partial{static_cast<int>(a_.head_dim - i)});
  }

  float sink(Index head) const {
    float logit = -kInfinity;
    if (a_.sinks) convert(item_address(a_.sinks, head), a_.sinks.dtype, 1, 1, &logit, DType::f32);
    return logit;
  }

  // Adds one query's splits, in order.
  void join(Index first, Index splits, float sink, const float* gates, T* target) const {
    const auto partial = [&](Index split) { return partials_.floats(first + split * group_); };
    float largest = sink;
    for (Index split = 0; split < splits; ++split) largest = std::max(largest, partial(split)[pitch_ - 2]);
    float total = a_.sinks ? exp_bounded(splat(sink - largest))[0] : 0;
    alignas(64) float sums[kMostHeadDim] = {};
    for (Index split = 0; split < splits; ++split) {
      const float* part = partial(split);
      const Vec share = exp_bounded(splat(part[pitch_ - 2] - largest));
      for (Index i = 0; i < a_.head_dim; i += kLanes) store(sums + i, fma(load(part + i), share, load(sums + i)));
      total += part[pitch_ - 1] * share[0];
    }
    if (gates) {
      for_each_vector(a_.head_dim, [&](Index i, auto lanes) TW_LAMBDA {
        store(sums + i, load(sums + i, lanes) * sigmoid(load(gates + i, lanes)), lanes);
      });
    }
    convert(sums, DType::f32, a_.head_dim, 1 / total, target, out_.dtype);
  }

  const Attention& a_;
  const std::span<const Row> rows_;
  const Values qkv_, out_;
  const Index group_ = a_.heads / a_.kv_heads, pitch_ = round_up(a_.head_dim, 16) + 16;
  std::vector<std::atomic<Index>> unfinished_;  // each unit's splits
  std::vector<Task> tasks_;
  Values partials_;  // [task][query]: the weighted sum of the values, then what `weigh` gives
};

// qkv: float32 rows of [q | k | v].
inline void attend(const Attention& attention, std::span<const Row> rows, const Values& qkv, const Values& out,
                   Room& room) {
  with_float_type(out.dtype, [&]<class T>(T) { AttentionPass<T>(attention, rows, qkv, out, room).run(); });
}

}  // namespace tw::TW_ISA::decoding
