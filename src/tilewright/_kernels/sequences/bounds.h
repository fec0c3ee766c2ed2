// Where each sequence lies: in a row of a batch, or packed end to end by cu_seqlens.
#pragma once

#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA::sequences {

// Tokens are numbered through the whole batch. Sequence i is those from bounds[i] up to bounds[i + 1].
class Bounds {
 public:
  // Raises IndexError if the values of cu_seqlens, which may be None, fall or pass the end.
  Bounds(const char* op, const Tensor& cu_seqlens, Index batch, Index length)
      : count_(cu_seqlens ? cu_seqlens.size(0) - 1 : batch), values_(count_ + 1) {
    for (Index i = 0, before = 0; i <= count_; before = values_[i++]) {
      values_[i] = cu_seqlens ? value_at(cu_seqlens, i * cu_seqlens.stride(0)) : i * length;
      if (values_[i] < before || values_[i] > batch * length) {
        fail_index("%s: cu_seqlens[%lld] must be between %lld and %lld; got %lld", op, static_cast<long long>(i),
                   static_cast<long long>(before), static_cast<long long>(length), static_cast<long long>(values_[i]));
      }
    }
  }

  TW_INLINE Index count() const { return count_; }
  TW_INLINE const Index& operator[](Index i) const { return values_[i]; }

 private:
  static Index value_at(const Tensor& indices, Index offset) {
    switch (indices.dtype) {
      case DType::i64: return indices.as<int64_t>()[offset];
      case DType::i32: return indices.as<int32_t>()[offset];
      case DType::i16: return indices.as<int16_t>()[offset];
      case DType::i8: return indices.as<int8_t>()[offset];
      default: return indices.as<uint8_t>()[offset];
    }
  }

  Index count_;
  Buffer<Index> values_;
};

}  // namespace tw::TW_ISA::sequences
