// The records of records.py, as cpu.py writes them out. Each reads its fields in the order of their declaration.
#pragma once

#include <optional>
#include <vector>

#include "_kernels/product/product.h"

namespace tw::TW_ISA::decoding {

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
  bool rotates = source.integer(), interleaved = source.integer();
  float scale = source.real(), softcap = source.real();  // 0 for no cap
  Index window = source.integer();                       // how many earlier tokens it sees

  Index kv_heads = keys.size(1), capacity = keys.size(2), head_dim = keys.size(3);
  Index heads = inputs.outputs() / head_dim - 2 * kv_heads;

  Index tokens_seen(Index length) const { return std::min(length, window) + 1; }
};

struct FeedForward {
  Source& source;
  Index activation = source.integer();
  Joint inputs{source}, output{source};
};

struct Mixture {
  Source& source;
  Index top_k = source.integer();
  bool normalizes = source.integer();
  Joint router{source};
  Matrix gate_up{source}, down{source};
};

struct Layer {
  Source& source;
  Step norm{source}, after_attention{source}, mlp_norm{source}, after_mlp{source};
  Attention attention{source};
  std::optional<Mixture> mixture = source.integer() ? std::optional(Mixture{source}) : std::nullopt;
  std::optional<FeedForward> mlp = mixture ? std::nullopt : std::optional(FeedForward{source});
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
