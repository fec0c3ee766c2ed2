// Losses mix dtypes freely. Blocks of each tensor pass through float32 scratch in L1, so that a formula need
// not be compiled for each combination.
#pragma once

#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA::losses {

constexpr Index kBlock = 256;

enum Reduction { kMean, kSum, kNone };  // in the order of checks.REDUCTIONS

struct alignas(64) Scratch {
  float values[kBlock];
};

template <class T> TW_INLINE void widen_integers(const T* __restrict source, Index count, float* __restrict target) {
  constexpr Index kRun = 64;  // at -O2 the compiler vectorises only a loop of known length
  Index i = 0;
  for (; i + kRun <= count; i += kRun) {
    prefetch_ahead(source + i);
    for (Index j = 0; j < kRun; ++j) target[i + j] = static_cast<float>(source[i + j]);
  }
  for (; i < round_up(count, kLanes); ++i) target[i] = i < count ? static_cast<float>(source[i]) : 0.f;
}

// `count` <= kBlock elements from `offset` on, as float32, with zeros up to a whole vector.
__attribute__((noinline)) inline const float* stage(const Tensor& source, Index offset, Index count, Scratch& scratch) {
  float* target = scratch.values;
  switch (source.dtype) {
    case DType::i64: return widen_integers(source.as<int64_t>() + offset, count, target), target;
    case DType::i32: return widen_integers(source.as<int32_t>() + offset, count, target), target;
    case DType::i16: return widen_integers(source.as<int16_t>() + offset, count, target), target;
    case DType::i8: return widen_integers(source.as<int8_t>() + offset, count, target), target;
    case DType::u8:
    case DType::boolean: return widen_integers(source.as<uint8_t>() + offset, count, target), target;
    default: break;
  }
  with_float_type(source.dtype, [=, &source]<class T>(T) TW_LAMBDA {
    constexpr Index kLine = 64 / sizeof(T);
    const T* values = source.as<T>() + offset;
    Index i = 0;
    for (; i + kLine <= count; i += kLine) {
      prefetch_ahead(values + i);
#pragma GCC unroll 8
      for (Index j = 0; j < kLine; j += kLanes) store(target + i + j, load(values + i + j));
    }
    for_each_vector(count - i,
                    [=](Index j, auto lanes) TW_LAMBDA { store(target + i + j, load(values + i + j, lanes)); });
  });
  return target;
}

// Rounds `count` values into `target` from `offset` on.
__attribute__((noinline)) inline void unstage(const Tensor& target, Index offset, Index count, const Scratch& scratch,
                                              bool streaming = false) {
  const float* source = scratch.values;
  with_float_type(target.dtype, [=, &target]<class T>(T) TW_LAMBDA {
    T* values = target.as<T>() + offset;
    for_each_vector(count, streaming,
                    [=](Index i, auto lanes) TW_LAMBDA { store(values + i, load(source + i), lanes); });
  });
}

// One row of a tensor as float32, with zeros up to a whole vector.
class WideRow {
 public:
  explicit WideRow(Index width) : blocks_(ceil_div(width, kBlock)), width_(width) {}

  float* values() const { return reinterpret_cast<float*>(blocks_.data()); }
  void read(const Tensor& source, Index row) { read_at(source, row_offset(source, row)); }
  void read_at(const Tensor& source, Index offset) {
    for (Index i = 0; i < width_; i += kBlock)
      stage(source, offset + i, std::min(kBlock, width_ - i), blocks_[i / kBlock]);
  }
  void write(const Tensor& target, Index row, bool streaming = false) const {
    const Index offset = row_offset(target, row);
    for (Index i = 0; i < width_; i += kBlock) {
      unstage(target, offset + i, std::min(kBlock, width_ - i), blocks_[i / kBlock], streaming);
    }
  }

 private:
  Buffer<Scratch> blocks_;
  Index width_;
};

// Adds up parts in a fixed order, and divides by `count` for a mean.
inline float reduce_parts(const double* parts, Index length, int reduction, double count) {
  double total = 0;
  for (Index i = 0; i < length; ++i) total += parts[i];
  return static_cast<float>(reduction == kMean ? total / std::max(count, 1.0) : total);
}

}  // namespace tw::TW_ISA::losses
