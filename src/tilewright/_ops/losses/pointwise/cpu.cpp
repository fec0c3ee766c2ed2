// The pointwise skeleton. Every tensor is flat memory, in the same order.
#include "_ops/losses/staging.h"
#include "formulas.h"

namespace tw::TW_ISA::losses::pointwise {
namespace {

constexpr int kSlots = 5;
constexpr Index kChunk = 32 * kBlock;  // each has its own partial sum, whatever the thread count

// Reads a tensor at the loss's `total` positions. A smaller one has each value repeated, and None is zeros.
class Reader {
 public:
  void open(const Tensor& tensor, Index total) {
    tensor_ = &tensor;
    repeat_ = tensor ? total / tensor.numel() : 0;
    if (repeat_ != 1) scratch_ = {};
  }

  TW_INLINE const float* read(Index first, Index count) {
    if (repeat_ == 1) return stage(*tensor_, first, count, scratch_);
    if (repeat_ != 0 && first + count > good_until_) fill(first, count);
    return scratch_.values;
  }

 private:
  void fill(Index first, Index count) {
    const Index lowest = first / repeat_, distinct = (first + count - 1) / repeat_ - lowest + 1;
    Scratch staged;
    const float* values = stage(*tensor_, lowest, distinct, staged);
    for (Index i = 0, begin = 0; i < distinct; ++i) {
      const Index end = i + 1 < distinct ? (lowest + i + 1) * repeat_ - first : kBlock;
      float* run = scratch_.values + begin;
      const Vec value = splat(values[i]);
      for_each_vector(end - begin, [=](Index j, auto lanes) TW_LAMBDA { store(run + j, value, lanes); });
      begin = end;
    }
    good_until_ = distinct == 1 ? (lowest + 1) * repeat_ : 0;
  }

  Scratch scratch_;
  const Tensor* tensor_;
  Index repeat_;
  Index good_until_ = 0;  // reads move forward, and up to here the scratch holds their one value
};

// One thread's view of a block of every operand.
class Operands {
 public:
  Operands(TensorList tensors, const Tensor& mask, Index total) : has_mask_(mask) {
    for (int slot = 0; slot < kSlots; ++slot) readers_[slot].open(tensors[slot], total);
    mask_reader_.open(mask, total);
  }

  void read(Index first, Index count) {
    for (int slot = 0; slot < kSlots; ++slot) values[slot] = readers_[slot].read(first, count);
    mask = has_mask_ ? mask_reader_.read(first, count) : nullptr;
  }

  std::array<const float*, kSlots> values;
  const float* mask;

 private:
  Reader readers_[kSlots], mask_reader_;
  bool has_mask_;
};

template <auto formula>
TW_INLINE auto term_at(std::array<const float*, kSlots> operands, Index i, Constants constants) {
  constexpr int kCount = decltype(formula(nullptr, constants))::kOperands;
  Vec x[kCount];
#pragma GCC unroll 5
  for (int slot = 0; slot < kCount; ++slot) x[slot] = load(operands[slot] + i);
  return formula(x, constants);
}

template <auto formula> struct Values {
  // Gives the block's sum, and stores each value too unless `values` is null.
  static Vec run(const Operands& block, Index count, Constants constants, float* values) {
    const auto operands = block.values;
    const float* mask = block.mask;
    const auto value_at = [=](Index i) TW_LAMBDA {
      Vec value = term_at<formula>(operands, i, constants).value;
      if (mask) value = weighted(load(mask + i), value);
      if (values) store(values + i, value);
      return value;
    };
    Vec sum{};
    Index i = 0;
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) sum += value_at(i) + value_at(i + kLanes);
    for (; i < count; i += kLanes) sum += pad(value_at(i), Partial{static_cast<int>(count - i)}, 0.f);
    return sum;
  }
};

template <auto formula> struct Gradients {
  // Training mostly wants the first operand's gradient alone, which has a loop of its own.
  static void run(const Operands& block, Index count, Constants constants, const float* grad, float scale,
                  Scratch* results, bool only_first) {
    const auto operands = block.values;
    const float* mask = block.mask;
    const auto write = [=](int wanted) TW_LAMBDA {
      for (Index i = 0; i < count; i += kLanes) {
        const auto term = term_at<formula>(operands, i, constants);
        const Vec incoming = load(grad + i) * scale;
#pragma GCC unroll 5
        for (int slot = 0; slot < term.kOperands; ++slot) {
          if (slot >= wanted) continue;
          const Vec result = term.derivatives[slot] * incoming;
          store(results[slot].values + i, mask ? weighted(load(mask + i), result) : result);
        }
      }
    };
    if (only_first) write(1);
    else write(kSlots);
  }
};

// The commonest call needs no staging: a reduction, with no mask, of one or two whole operands of one dtype.
bool is_plain(TensorList tensors, const Tensor& mask, int reduction) {
  const Tensor &first = tensors[0], &second = tensors[1];
  return reduction != kNone && !mask && !tensors[2] &&
         (!second || (second.dtype == first.dtype && second.numel() == first.numel()));
}

// Calls body(term, T{}), where term(i, lanes) is the formula at position `first` + i of a plain call.
template <auto formula, bool kPrefetch = true, class Body>
TW_INLINE void with_plain_terms(TensorList tensors, Index first, Constants constants, Body body) {
  constexpr int kCount = decltype(formula(nullptr, constants))::kOperands;
  if constexpr (kCount <= 2) {
    with_float_type(tensors[0].dtype, [=]<class T>(T) TW_LAMBDA {
      const T *a = tensors[0].as<T>() + first, *b = tensors[kCount - 1].as<T>() + first;
      const auto term = [=](Index i, auto lanes) TW_LAMBDA {
        if constexpr (kPrefetch) prefetch_ahead(a + i), prefetch_ahead(b + i);
        const Vec x[] = {load(a + i, lanes), load(b + i, lanes)};
        return formula(x, constants);
      };
      body(term, T{});
    });
  }
}

template <auto formula> struct PlainSum {
  static double run(TensorList tensors, Index first, Index count, Constants constants) {
    double total = 0;
    with_plain_terms<formula>(tensors, first, constants, [&](auto term, auto) TW_LAMBDA {
      total = sum_vectors(
          count, [=](Vec sum, Index i, auto lanes) TW_LAMBDA { return sum + pad(term(i, lanes).value, lanes, 0.f); });
    });
    return total;
  }
};

// Constant derivatives need no operand, so the compiler drops its loads.
template <auto formula> constexpr bool kLinear = false;
template <> constexpr bool kLinear<identity> = true;
template <> constexpr bool kLinear<difference> = true;

// Of the first operand, and of the second if it has a result.
template <auto formula> struct PlainGradient {
  static void run(TensorList tensors, Index first, Index count, Constants constants, float grad, TensorList results,
                  bool streaming) {
    with_plain_terms<formula, !kLinear<formula>>(tensors, first, constants, [&]<class T>(auto term, T) TW_LAMBDA {
      T *target = results[0].as<T>() + first, *second = results[1] ? results[1].as<T>() + first : nullptr;
      const auto write = [=](bool both) TW_LAMBDA {
        for_each_vector(count, streaming, [=](Index i, auto lanes) TW_LAMBDA {
          const auto found = term(i, lanes);
          store(target + i, found.derivatives[0] * grad, lanes);
          if (both) store(second + i, found.derivatives[found.kOperands - 1] * grad, lanes);
        });
      };
      if (second) write(true);
      else write(false);
    });
  }
};

Vec sum_block(const float* values, Index count) {
  const auto add = [=](Vec sum, Index i, auto lanes) TW_LAMBDA { return sum + pad(load(values + i), lanes, 0.f); };
  return fold_vectors(0, count, Vec{}, add, [](Vec a, Vec b) { return a + b; });
}

void pointwise_loss_forward(TensorList tensors, Tensor mask, Tensor loss, Tensor divisor, int formula, int reduction,
                            float c0, float c1, float c2) {
  const Index total = tensors[0].numel(), chunks = ceil_div(total, kChunk);
  const bool streaming = prepare_output(loss), plain = is_plain(tensors, mask, reduction);
  const auto compute = kFormulas<Values>.at(formula);
  Buffer<double> sums(chunks), weights(chunks);
  parallel_for(chunks, kChunk, [&](Index begin, Index end) {
    Operands block(tensors, mask, total);
    Scratch values;
    for (Index chunk = begin; chunk < end; ++chunk) {
      if (plain) {
        sums[chunk] =
            kFormulas<PlainSum>[formula](tensors, chunk* kChunk, std::min(kChunk, total - chunk* kChunk), {c0, c1, c2});
        continue;
      }
      Vec sum{}, weight{};
      for (Index first = chunk * kChunk; first < std::min(total, (chunk + 1) * kChunk); first += kBlock) {
        const Index count = std::min(kBlock, total - first);
        block.read(first, count);
        sum += compute(block, count, {c0, c1, c2}, reduction == kNone ? values.values : nullptr);
        if (reduction == kNone) unstage(loss, first, count, values, streaming);
        if (divisor) weight += sum_block(block.mask, count);
      }
      sums[chunk] = reduce_sum(sum), weights[chunk] = reduce_sum(weight);
    }
    finish_streaming();
  });
  if (divisor) *divisor.as<float>() = std::max(reduce_parts(weights.data(), chunks, kSum, 0), 1.f);
  const double count = divisor ? double{*divisor.as<float>()} : total;
  if (reduction != kNone) *loss.as<float>() = reduce_parts(sums.data(), chunks, reduction, count);
}

void pointwise_loss_backward(Tensor grad, Tensor divisor, TensorList tensors, Tensor mask, TensorList results,
                             int formula, int reduction, float c0, float c1, float c2) {
  const Index total = tensors[0].numel();
  const float scale = divisor ? 1 / *divisor.as<float>() : reduction == kMean ? 1.0 / total : 1;
  const auto compute = kFormulas<Gradients>.at(formula);
  const bool only_first =
      std::none_of(results.items + 1, results.items + kSlots, [](const Tensor& result) { return bool(result); });
  const bool plain = results[0] && is_plain(tensors, mask, reduction);
  bool streaming[kSlots];
  for (int slot = 0; slot < kSlots; ++slot) streaming[slot] = prepare_output(results[slot]);
  parallel_for(ceil_div(total, kBlock), kBlock, [&](Index begin, Index end) {
    if (plain) {
      const Index first = begin * kBlock, count = std::min(total, end * kBlock) - first;
      const bool streams = streaming[0] && (only_first || streaming[1]);
      kFormulas<PlainGradient>[formula](tensors, first, count, {c0, c1, c2}, * grad.as<float>()* scale, results,
                                        streams);
      return finish_streaming();
    }
    Operands block(tensors, mask, total);
    Reader incoming;
    incoming.open(grad, total);
    Scratch gradients[kSlots];
    for (Index first = begin * kBlock; first < end * kBlock; first += kBlock) {
      const Index count = std::min(kBlock, total - first);
      block.read(first, count);
      compute(block, count, {c0, c1, c2}, incoming.read(first, count), scale, gradients, only_first);
      for (int slot = 0; slot < kSlots; ++slot) {
        if (results[slot]) unstage(results[slot], first, count, gradients[slot], streaming[slot]);
      }
    }
    finish_streaming();
  });
}

TW_EXPORT(pointwise_loss_forward);
TW_EXPORT(pointwise_loss_backward);

}  // namespace
}  // namespace tw::TW_ISA::losses::pointwise
