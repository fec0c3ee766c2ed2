// The records of records.py, as cpu.py writes them out. Each reads its fields in the order of their declaration.
#pragma once

#include <optional>
#include <vector>

#include "_kernels/product/product.h"

namespace tw::TW_ISA::decoding {

constexpr Index kMostHeadDim = 256;  // as in fit.py

struct Source {
  const Tensor* tensors;
  const double* numbers;

  const Tensor& tensor() { return *tensors++; }
  float real() { return *numbers++; }
  Index integer() { return *numbers++; }

  template <class Record> std::vector<Record> list() {
    std::vector<Record> records;
    const Index count = integer();
    records.reserve(count);
    for (Index i = 0; i < count; ++i) records.push_back({*this});
    return records;
  }

  template <class Record> std::optional<Record> record_if(bool exists) {
    return exists ? std::optional(Record{*this}) : std::nullopt;
  }

  Packed packed() {
    Argument arguments[Packed::kLetters.size()];
    for (Argument* next = arguments; const char letter : Packed::kLetters) {
      if (letter == 'T') next++->tensor = tensor();
      else if (letter == 'r') next++->real = *numbers++;
      else next++->integer = integer();
    }
    return Packed(arguments);
  }
};

// An RMS norm if it has a weight, and otherwise a factor.
struct Step {
  Source& source;
  const Tensor& weight = source.tensor();
  float eps = source.real(), offset = source.real(), factor = source.real();
};

// (outputs, inputs), or a stack of such.
struct Matrix {
  Source& source;
  const Tensor& dense = source.tensor();
  std::optional<Packed> packed = dense ? std::nullopt : std::optional(source.packed());
  const int32_t* permutation = dense ? nullptr : source.tensor().as<int32_t>();
  Index outputs = dense ? dense.size(-2) : packed->rows, inputs = dense ? dense.size(-1) : source.integer();
};

struct Adapter {
  Source& source;
  const Tensor &a = source.tensor(), &b = source.tensor(), &seed = source.tensor();  // only with dropout
  float scale = source.real();
  int threshold = source.integer();
};

struct Projection {
  Source& source;
  Matrix matrix{source};
  const Tensor& bias = source.tensor();
  std::vector<Adapter> adapters = source.list<Adapter>();
};

// Projections of one input, whose outputs lie side by side.
struct Joint {
  Source& source;
  std::vector<Projection> parts = source.list<Projection>();

  Index outputs() const {
    Index count = 0;
    for (const Projection& part : parts) count += part.matrix.outputs;
    return count;
  }
};

struct Attention {
  Source& source;
  Joint inputs{source}, output{source};
  Step q_norm{source}, k_norm{source};
  const Tensor &keys = source.tensor(), &values = source.tensor(), &cos = source.tensor(), &sin = source.tensor();
  const Tensor& sinks = source.tensor();
  bool rotates = source.integer(), interleaved = source.integer(), gated = source.integer();
  float scale = source.real(), softcap = source.real();  // 0 for no cap
  Index window = source.integer();                       // how many earlier tokens it sees

  Index kv_heads = keys.size(1), capacity = keys.size(2), head_dim = keys.size(3);
  Index query_pitch = gated ? 2 * head_dim : head_dim;
  Index heads = (inputs.outputs() - 2 * kv_heads * head_dim) / query_pitch;

  Index tokens_seen(Index length) const { return std::min(length, window) + 1; }
};

struct Columns {
  Source& source;
  Index start = source.integer(), stride = source.integer();
};

struct DeltaNet {
  Source& source;
  Joint inputs{source}, output{source};
  Step norm{source};
  const Tensor &recent = source.tensor(), &state = source.tensor();
  // These four are float32, and the taps are (W, channels).
  const Tensor &taps = source.tensor(), &bias = source.tensor(), &a_log = source.tensor(), &dt_bias = source.tensor();
  Index key_heads = source.integer();
  Columns q{source}, k{source}, v{source}, z{source}, b{source}, a{source};

  Index value_heads = state.size(1), key_dim = state.size(2), value_dim = state.size(3);
};

struct FeedForward {
  Source& source;
  Index activation = source.integer();
  Joint inputs{source}, output{source};
};

struct SharedExpert {
  Source& source;
  Index activation = source.integer();
  bool gated = source.integer();
  Joint output{source};

  Index hidden = output.parts[0].matrix.inputs;
};

struct Mixture {
  Source& source;
  Index experts = source.integer(), top_k = source.integer();
  bool normalizes = source.integer();
  Joint inputs{source};  // as `Mixture.inputs`
  Matrix gate_up{source}, down{source};
  std::optional<SharedExpert> shared = source.record_if<SharedExpert>(source.integer());
};

struct Layer {
  Source& source;
  Step norm{source}, after_attention{source}, mlp_norm{source}, after_mlp{source};
  std::optional<DeltaNet> net = source.record_if<DeltaNet>(source.integer());
  std::optional<Attention> attention = source.record_if<Attention>(!net);
  std::optional<Mixture> mixture = source.record_if<Mixture>(source.integer());
  std::optional<FeedForward> mlp = source.record_if<FeedForward>(!mixture);
};

struct Decoder {
  Source& source;
  Matrix embedding{source};
  Step norm{source};
  Joint head{source};
  float embedding_scale = source.real(), divisor = source.real(), softcap = source.real();  // 0 for no cap
  std::vector<Layer> layers = source.list<Layer>();
};

// A row of the batch that is not idle.
struct Row {
  Index number, token, position, length, slot;
};

}  // namespace tw::TW_ISA::decoding
