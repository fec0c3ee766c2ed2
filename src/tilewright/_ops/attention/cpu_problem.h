// One call of attention: its tensors, its sequences with their indices checked, and where each row lies.
#pragma once

#include <vector>

#include "_kernels/simd/kernel.h"
#include "_kernels/simd/workers.h"

namespace tw::TW_ISA::attention {

// AttentionParams in primitives.py.
struct Params {
  Index max_q, max_k, window_left, window_right, bottom_right;
  float scale, softcap;
  Index drop_below;
  float keep_gain;
};

struct Sequence {
  Index batch, index, q_start, q_length, k_start, k_length;
  Index shift;         // a query's position among the keys, minus its index
  Index lower, upper;  // query i sees the keys from i + lower to i + upper
};

// The start of a row of a (B, H, S, D) tensor.
inline char* row_at(const Tensor& x, Index batch, Index head, Index token) {
  return x.as<char>() + (batch * x.strides[0] + head * x.strides[1] + token * x.strides[2]) * item_size(x.dtype);
}

inline void check_boundaries(const char* op, char side, const Tensor& cu_seqlens, Index tokens, Index longest) {
  long long before = 0;
  for (long long i = 0; i < cu_seqlens.size(0); ++i) {
    const long long bound = index_at(cu_seqlens, i), most = tokens, claimed = longest;
    if (bound < before || bound > most) {
      fail_index("%s: cu_seqlens_%c[%lld] must be between %lld and %lld; got %lld", op, side, i, before, most, bound);
    }
    if (i && bound - before > claimed) {
      fail_value("%s: max_seqlen_%c must be at least %lld; got %lld", op, side, bound - before, claimed);
    }
    before = bound;
  }
}

struct Problem {
  Tensor q, k, v, mask, slopes, sinks, seed, cu_q, cu_k, page_table, kv_lens;
  Params params;
  Index heads = q.size(1), kv_heads = k.size(1), group = heads / std::max<Index>(kv_heads, 1);
  Index head_dim = q.size(3), v_head_dim = v.size(3);
  std::vector<Sequence> sequences = find_sequences();

  float sink(Index head) const {
    float value = -kInfinity;
    if (sinks) with_float_type(sinks.dtype, [&]<class T>(T) { value = load_one(sinks.as<T>() + head); });
    return value;
  }

  Index checked_kv_length(long long request) const {
    const long long length = index_at(kv_lens, request), capacity = params.max_k, pages = k.size(0);
    if (length < 0 || length > capacity) {
      fail_index("paged_attention: kv_lens[%lld] must be between 0 and %lld; got %lld", request, capacity, length);
    }
    for (long long entry = 0; entry * k.size(2) < length; ++entry) {
      const long long page = index_at(page_table, request * page_table.stride(0) + entry);
      if (page >= 0 && page < pages) continue;
      fail_index("paged_attention: page_table[%lld, %lld] must be between 0 and %lld; got %lld", request, entry,
                 pages - 1, page);
    }
    return length;
  }

  std::vector<Sequence> find_sequences() const {
    const char* op = page_table ? "paged_attention" : "attention_varlen";
    if (cu_q) check_boundaries(op, 'q', cu_q, q.size(2), params.max_q);
    if (cu_k) check_boundaries(op, 'k', cu_k, k.size(2), params.max_k);
    std::vector<Sequence> found(cu_q ? cu_q.size(0) - 1 : q.size(0));
    for (Index i = 0; i < std::ssize(found); ++i) {
      const Range queries = cu_q ? Range{index_at(cu_q, i), index_at(cu_q, i + 1)} : Range{0, q.size(2)};
      const Range keys =
          cu_k ? Range{index_at(cu_k, i), index_at(cu_k, i + 1)} : Range{0, kv_lens ? checked_kv_length(i) : k.size(2)};
      const Index shift = params.bottom_right * (keys.size() - queries.size()),
                  longest = std::max(keys.size(), queries.size());
      found[i] = {cu_q ? 0 : i,
                  i,
                  queries.begin,
                  queries.size(),
                  keys.begin,
                  keys.size(),
                  shift,
                  shift - std::min(params.window_left, longest),
                  shift + std::min(params.window_right, longest)};
    }
    return found;
  }

  // Calls body(head, token) for the rows of `like` that are in no sequence.
  template <class Body> static void for_each_unused(const Tensor& cu_seqlens, const Tensor& like, Body body) {
    if (!cu_seqlens) return;
    for (const Range tokens :
         {Range{0, index_at(cu_seqlens, 0)}, Range{index_at(cu_seqlens, cu_seqlens.size(0) - 1), like.size(2)}}) {
      for (Index token = tokens.begin; token < tokens.end; ++token) {
        for (Index head = 0; head < like.size(1); ++head) body(head, token);
      }
    }
  }

  static void zero_unused(const Tensor& cu_seqlens, const Tensor& x) {
    const Index bytes = x.size(3) * item_size(x.dtype);
    for_each_unused(cu_seqlens, x, [&](Index head, Index token) { std::memset(row_at(x, 0, head, token), 0, bytes); });
  }
};

// One key head of one sequence. Its rows run over the query heads that share it, then over the queries.
struct WorkUnit {
  const Problem& problem;
  const Sequence& sequence;
  Index kv_head;

  Index rows() const { return sequence.q_length * problem.group; }
  Index query(Index row) const { return row / problem.group; }
  Index head(Index row) const { return kv_head * problem.group + row % problem.group; }
  char* query_row(const Tensor& x, Index row) const {
    return row_at(x, sequence.batch, head(row), sequence.q_start + query(row));
  }

  // Into a contiguous (B, H, S) tensor.
  Index statistic(Index row) const {
    return (sequence.batch * problem.heads + head(row)) * problem.q.size(2) + sequence.q_start + query(row);
  }

  char* key_row(const Tensor& x, Index key) const {
    if (!problem.page_table) return row_at(x, sequence.batch, kv_head, sequence.k_start + key);
    const Index entry = static_cast<uint32_t>(key) / static_cast<uint32_t>(x.size(2));
    const Index page = index_at(problem.page_table, sequence.index * problem.page_table.stride(0) + entry);
    return row_at(x, page, kv_head, key - entry * x.size(2));
  }

  // The same as functions of the row, for pack_rows and unpack_rows.
  auto query_rows(const Tensor& x) const {
    return [this, &x](Index row) { return query_row(x, row); };
  }
  auto key_rows(const Tensor& x) const {
    return [this, &x](Index key) { return key_row(x, key); };
  }

  // The keys that any of these rows sees, and the rows that see any of these keys.
  Range keys_of(Range some) const {
    return Range{query(some.begin) + sequence.lower, query(some.end - 1) + sequence.upper + 1}.within(
        {0, sequence.k_length});
  }
  Range rows_of(Range keys) const {
    return Range{(keys.begin - sequence.upper) * problem.group, (keys.end - sequence.lower) * problem.group}.within(
        {0, rows()});
  }
};

}  // namespace tw::TW_ISA::attention
