// One call of the delta rule: its tensors, its sequences with their bounds checked, and where each row lies.
#pragma once

#include "_kernels/sequences/bounds.h"
#include "_kernels/simd/workers.h"
#include "cpu_blocks.h"

namespace tw::TW_ISA::delta {

// Strong decay makes subnormal products, each of which costs Intel's cores a hundred cycles. While this lives, this
// thread's are zero.
class FlushSubnormals {
#ifdef __SSE__
 public:
  FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_ | kFlushToZero); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000;
  const unsigned saved_ = __builtin_ia32_stmxcsr();
#endif
};

// A contiguous (B, S, Hv) tensor as float32, head by head: a head's thread then shares no cache line with the others.
class ByHead {
 public:
  explicit ByHead(const Tensor& x) : x_(x), tokens_(x.rows()), values_(x.numel()) {}

  float* at(Index head, Index token) const { return values_.data() + head * tokens_ + token; }

  void read() const {
    for_each_run([&]<class T>(T* strided, float* dense, Index count) {
      T run[kLanes] = {};
      for (Index i = 0; i < count; ++i) run[i] = strided[i * x_.size(2)];
      store_up_to(dense, load(static_cast<const T*>(run)), count);
    });
  }
  void write() const {
    for_each_run([&]<class T>(T* strided, const float* dense, Index count) {
      T run[kLanes];
      store(static_cast<T*>(run), load_up_to(dense, count));
      for (Index i = 0; i < count; ++i) strided[i * x_.size(2)] = run[i];
    });
  }

 private:
  template <class Body> void for_each_run(Body body) const {
    const Index heads = x_.size(2);
    with_float_type(x_.dtype, [&]<class T>(T) {
      parallel_for(ceil_div(tokens_, kLanes), kLanes * heads, [&](Index begin, Index end) {
        for (Index token = begin * kLanes; token < end * kLanes; token += kLanes) {
          for (Index head = 0; head < heads; ++head)
            body(x_.as<T>() + token * heads + head, at(head, token), std::min<Index>(kLanes, tokens_ - token));
        }
      });
    });
  }

  Tensor x_;
  Index tokens_;
  Buffer<float> values_;
};

struct Sequence {
  Index index, batch, start, length;
  Index chunks() const { return ceil_div(length, kChunk); }
  Range chunk(Index number) const { return Range{start, start + length}.part(number * kChunk, kChunk); }
};

// One key head of one sequence. Its strips are the panels of each of its value heads in turn; their states are
// independent of each other.
struct Unit {
  Sequence sequence;
  Index key_head;
};

// Some panels of one value head, and the strip that the first is.
struct Columns {
  Index head;
  Range panels;
  Index strip;
};

struct Problem {
  Tensor q, k, v;
  ByHead g, beta;
  Tensor initial, cu_seqlens;
  float scale;
  bool normalize;
  Index key_heads = k.size(2), heads = v.size(2), group = heads / std::max<Index>(key_heads, 1);
  Index size_k = k.size(3), size_v = v.size(3), depth = round_up(size_k, kChunk);
  Index panels = ceil_div(size_v, kPanel), strips = group * panels;
  Index strip_size = depth * kPanel;  // of a state
  TW_ISA::sequences::Bounds bounds{"gated_delta_rule", cu_seqlens, v.size(0), v.size(1)};
  std::vector<Sequence> sequences = find_sequences();

  std::vector<Sequence> find_sequences() const {
    std::vector<Sequence> found(bounds.count());
    for (Index i = 0; i < bounds.count(); ++i) {
      const Index batch = cu_seqlens ? 0 : i;
      found[i] = {i, batch, bounds[i] - batch * v.size(1), bounds[i + 1] - bounds[i]};
    }
    return found;
  }

  // Of the tokens in no sequence, in a contiguous (B, S, ...) tensor.
  void zero_unused(const Tensor& x) const {
    if (!cu_seqlens || x.numel() == 0) return;
    const Index bytes = x.numel() / x.size(1) * item_size(x.dtype), end = bounds[bounds.count()];
    std::memset(x.data, 0, bounds[0] * bytes);
    std::memset(x.as<char>() + end * bytes, 0, (x.size(1) - end) * bytes);
  }

  // A token's place in a ByHead.
  Index position(const Sequence& sequence, Index token) const { return sequence.batch * v.size(1) + token; }

  // Of a (B, S, H, D) tensor.
  static Rows rows(const Tensor& x, const Sequence& sequence, Range tokens, Index head) {
    if (tokens.size() == 0) return {};
    const Index size = item_size(x.dtype);
    const Index offset = sequence.batch * x.strides[0] + tokens.begin * x.strides[1] + head * x.strides[2];
    return {x.as<char>() + offset * size, x.strides[1] * size, x.size(3) * size, tokens.size(), x.dtype};
  }
  static Rows narrowed(Rows rows, Range panels) {
    const Index bytes = kPanel * item_size(rows.dtype), skipped = panels.begin * bytes;
    if (rows.count) rows.first += skipped, rows.bytes = std::min(rows.bytes - skipped, panels.size() * bytes);
    return rows;
  }
  static Rows rows(const Tensor& x, const Sequence& sequence, Range tokens, const Columns& columns) {
    return narrowed(rows(x, sequence, tokens, columns.head), columns.panels);
  }

  // Of a contiguous (N, Hv, K, V) tensor.
  float* state(const Tensor& states, const Sequence& sequence, Index head) const {
    return states.as<float>() + (sequence.index * heads + head) * size_k * size_v;
  }
  Rows state_rows(const Tensor& states, const Sequence& sequence, const Columns& columns) const {
    char* first = reinterpret_cast<char*>(state(states, sequence, columns.head));
    return narrowed({first, size_v * 4, size_v * 4, size_k}, columns.panels);
  }

  Columns whole_head(const Unit& unit, Index member) const {
    return {unit.key_head * group + member, {0, panels}, member * panels};
  }
  template <class Body> void for_each_head(const Unit& unit, Range some, Body body) const {
    for (Index strip = some.begin; strip < some.end; strip = round_up(strip + 1, panels)) {
      const Range within = Range{0, panels}.part(strip % panels, some.end - strip);
      body(Columns{unit.key_head * group + strip / panels, within, strip});
    }
  }

  // Between a tensor of states, which may be None, and `strips` strips of which these are some.
  void load_state(const Tensor& states, const Unit& unit, Range some, float* target) const {
    if (!states) return (void)std::fill_n(target + some.begin * strip_size, some.size() * strip_size, 0.f);
    for_each_head(unit, some, [&](const Columns& columns) {
      load_panels(state_rows(states, unit.sequence, columns), depth, 1, target + columns.strip * strip_size);
    });
  }
  void store_state(const float* source, const Unit& unit, Range some, const Tensor& states) const {
    if (!states) return;
    for_each_head(unit, some, [&](const Columns& columns) {
      store_panels(source + columns.strip * strip_size, depth, 1, state_rows(states, unit.sequence, columns));
    });
  }
};

}  // namespace tw::TW_ISA::delta
