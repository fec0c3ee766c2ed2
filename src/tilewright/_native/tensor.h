// What a kernel sees of a PyTorch tensor. Shared by every instruction set, so it holds no vector code.
#pragma once

#include <cstdint>

#define TW_INLINE inline __attribute__((always_inline))
// For the lambdas of inner loops, which the compiler otherwise leaves as calls in large functions.
#define TW_LAMBDA __attribute__((always_inline))

namespace tw {

using Index = int64_t;

// Every 8-bit float arrives as u8.
enum class DType : uint8_t { none, f32, f16, bf16, f64, i64, i32, i16, i8, u8, boolean };

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

struct Tensor {
  void* data;
  DType dtype;  // DType::none for Python's None
  int ndim;
  const Index* shape;
  const Index* strides;  // in elements

  TW_INLINE explicit operator bool() const { return dtype != DType::none; }
  TW_INLINE Index size(int axis) const { return shape[axis < 0 ? axis + ndim : axis]; }
  TW_INLINE Index stride(int axis) const { return strides[axis < 0 ? axis + ndim : axis]; }
  TW_INLINE Index numel() const { return ndim ? rows() * size(-1) : 1; }
  template <class T> TW_INLINE T* as() const { return static_cast<T*>(data); }

  // A row is a run along the last axis; rows count in row-major order over the other axes.
  TW_INLINE Index rows() const {
    Index count = 1;
    for (int axis = 0; axis < ndim - 1; ++axis) count *= shape[axis];
    return count;
  }

  // Null for None, so that optional tensors need no branch.
  template <class T> TW_INLINE T* row(Index index) const {
    if (ndim < 2) return as<T>();
    Index offset = 0;
    for (int axis = ndim - 2; axis > 0; --axis) {
      offset += index % shape[axis] * strides[axis];
      index /= shape[axis];
    }
    return as<T>() + offset + index * strides[0];
  }
};

// An element of an int64 or int32 tensor.
TW_INLINE Index index_at(const Tensor& indices, Index offset) {
  return indices.dtype == DType::i64 ? indices.as<int64_t>()[offset] : indices.as<int32_t>()[offset];
}

// Where a row starts, in elements.
TW_INLINE Index row_offset(const Tensor& tensor, Index row) { return tensor.row<char>(row) - tensor.as<char>(); }

struct TensorList {
  const Tensor* items;
  Index count;
  TW_INLINE const Tensor& operator[](Index index) const { return items[index]; }
};

TW_INLINE Index item_size(DType dtype) {
  switch (dtype) {
    case DType::f64:
    case DType::i64: return 8;
    case DType::f32:
    case DType::i32: return 4;
    case DType::f16:
    case DType::bf16:
    case DType::i16: return 2;
    default: return 1;
  }
}

}  // namespace tw
