// The decoding step: a whole model, for the rows that are not idle, in one threaded region.
#include <cinttypes>

#include "_native/team.h"
#include "cpu_attention.h"
#include "cpu_delta.h"
#include "cpu_experts.h"

namespace tw::TW_ISA {
namespace decoding {
namespace {

void require_below(const char* name, Index value, Index row, Index end) {
  if (value < 0 || value >= end)
    fail_index("decode_step: the %s of row %" PRId64 " must be from 0 to %" PRId64 "; got %" PRId64, name, row, end - 1,
               value);
}

void check(const Decoder& decoder, std::span<const Row> rows) {
  for (const Row& row : rows) {
    require_below("token", row.token, row.number, decoder.embedding.outputs);
    for (const Layer& layer : decoder.layers) {
      require_below("slot", row.slot, row.number, (layer.net ? layer.net->state : layer.attention->keys).size(0));
      if (layer.net) continue;
      const Attention& attention = *layer.attention;
      if (attention.rotates) require_below("position", row.position, row.number, attention.cos.size(0));
      if (attention.window >= attention.capacity) require_below("length", row.length, row.number, attention.capacity);
    }
    for (const Row& earlier : rows.first(&row - rows.data())) {
      if (earlier.slot == row.slot)
        fail_value("decode_step: rows %" PRId64 " and %" PRId64 " share slot %" PRId64, earlier.number, row.number,
                   row.slot);
    }
  }
}

class Pass {
 public:
  Pass(const Decoder& decoder, std::span<const Row> rows, const Tensor& logits)
      : decoder_(decoder), rows_(rows), logits_{logits.data, logits.dtype, std::ssize(rows), logits.size(1)} {}

  void run() {
    const std::vector<Layer>& layers = decoder_.layers;
    for_each_row(stream_, [&](Index row) {
      embed(rows_[row].token, stream_.floats(row), update_.floats(row));
      take(layers[0].norm, stream_.floats(row), width_, normed_.at(row), dtype_);
    });
    for (const Layer& layer : layers) {
      if (layer.net) delta_net(*layer.net);
      else self_attention(*layer.attention);
      add_and_normalize(layer.after_attention, layer.mlp_norm);
      if (layer.mlp) feed_forward(*layer.mlp);
      else experts_.run(*layer.mixture, normed_, update_, products_);
      add_and_normalize(layer.after_mlp, &layer == &layers.back() ? decoder_.norm : (&layer + 1)->norm);
    }
    products_.project(normed_, decoder_.head, logits_);
    finish_logits();
  }

 private:
  void embed(Index token, float* target, float* spare) const {
    const Matrix& table = decoder_.embedding;
    const float scale = decoder_.embedding_scale;
    if (table.dense)
      return convert(item_address(table.dense, token), table.dense.dtype, width_, scale, target, DType::f32);
    decode(*table.packed, {token, 1, 0, width_}, DType::f32, spare, width_);
    if (!table.permutation) return convert(spare, DType::f32, width_, scale, target, DType::f32);
    std::fill_n(target, width_, kNaN);
    for (Index i = 0; i < width_; ++i) {
      if (const uint32_t column = table.permutation[i]; column < width_) target[column] = spare[i] * scale;
    }
  }

  void self_attention(const Attention& attention) {
    const Values qkv = wide_.floats(count_, attention.inputs.outputs());
    const Values attended = narrow_.values(dtype_, count_, attention.heads * attention.head_dim);
    products_.project(normed_, attention.inputs, qkv);
    attend(attention, rows_, qkv, attended, partials_);
    products_.project(attended, attention.output, update_);
  }

  void delta_net(const DeltaNet& net) {
    const Values projected = wide_.floats(count_, net.inputs.outputs());
    const Values mixed = narrow_.values(dtype_, count_, net.value_heads * net.value_dim);
    products_.project(normed_, net.inputs, projected);
    recur(net, rows_, projected, mixed);
    products_.project(mixed, net.output, update_);
  }

  void feed_forward(const FeedForward& mlp) {
    const Values gate_up = wide_.floats(count_, mlp.inputs.outputs());
    const Values hidden = narrow_.values(dtype_, count_, gate_up.width / 2);
    products_.project(normed_, mlp.inputs, gate_up);
    gate(mlp.activation, gate_up, hidden);
    products_.project(hidden, mlp.output, update_);
  }

  void add_and_normalize(const Step& after, const Step& norm) {
    for_each_row(stream_, [&](Index row) {
      float *stream = stream_.floats(row), *update = update_.floats(row);
      if (after.weight) take(after, update, width_, update, DType::f32);
      for_each_vector(width_, [=, factor = splat(after.factor)](Index i, auto lanes) TW_LAMBDA {
        store(stream + i, fma(load(update + i, lanes), factor, load(stream + i, lanes)), lanes);
      });
      take(norm, stream, width_, normed_.at(row), dtype_);
    });
  }

  // The head filled the first rows. They move down to their own, the last first.
  void finish_logits() const {
    const float divisor = decoder_.divisor, cap = decoder_.softcap;
    const bool changes = divisor != 1 || cap;
    if (!changes && rows_.back().number == count_ - 1) return;
    with_float_type(dtype_, [&]<class T>(T) {
      parallel_for(logits_.width, 4 * count_, [&](Index begin, Index end) {
        for (Index row = count_; row-- > 0 && (changes || rows_[row].number != row);) {
          const T* source = static_cast<T*>(logits_.at(row, begin));
          T* target = static_cast<T*>(logits_.at(rows_[row].number, begin));
          for_each_vector(end - begin, [=](Index i, auto lanes) TW_LAMBDA {
            const Vec logit = load(source + i, lanes) / divisor;
            store(target + i, cap ? tanh(logit / cap) * cap : logit, lanes);
          });
        }
      });
    });
  }

  const Decoder& decoder_;
  const std::span<const Row> rows_;
  const Values logits_;
  const DType dtype_ = logits_.dtype;
  const Index count_ = logits_.rows, width_ = decoder_.embedding.inputs;
  Room stream_room_, update_room_, normed_room_, wide_, narrow_, partials_;
  const Values stream_ = stream_room_.floats(count_, width_), update_ = update_room_.floats(count_, width_),
               normed_ = normed_room_.values(dtype_, count_, width_);
  Products products_{rows_};
  Experts experts_;
};

}  // namespace
}  // namespace decoding

namespace {

void decode_step(const TensorList& tensors, const Tensor& numbers, const Tensor& tokens, const Tensor& positions,
                 const Tensor& lengths, const Tensor& slots, const Tensor& logits) {
  using namespace decoding;
  Source source{tensors.items, numbers.as<double>()};
  const Decoder decoder{source};
  std::vector<Row> rows;
  for (Index i = 0; i < tokens.size(0); ++i) {
    const Row row{i, tokens.as<Index>()[i], positions.as<int32_t>()[i], lengths.as<int32_t>()[i],
                  slots.as<int32_t>()[i]};
    if (row.length >= 0) rows.push_back(row);
  }
  check(decoder, rows);
  if (rows.empty()) return;
  Pass pass(decoder, rows, logits);
  with_team([&] { pass.run(); });
}

TW_EXPORT(decode_step);

}  // namespace
}  // namespace tw::TW_ISA
