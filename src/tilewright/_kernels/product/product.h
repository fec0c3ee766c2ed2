// The threaded matrix product, for other ops' C++ to call. cpu.cpp defines it.
#pragma once

#include <span>

#include "_kernels/formats/packed.h"
#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA {

// A line is a row of the left operand or a column of the right one; the depth is the axis that is summed over.
// One of the two strides is 1, or its axis has one element.
struct Operand {
  const void* data;
  Index line_stride, depth_stride;
  // Positions to gather along the axis that is not dense, or null. The right operand's lines are never gathered.
  const int32_t *line_index = nullptr, *depth_index = nullptr;
  // For a right operand in one of the formats, in place of `data`. It is packed along the axis whose stride is 1.
  const Packed* packed = nullptr;

  template <class T> TW_INLINE const T* at(Index line, Index k) const {
    return static_cast<const T*>(data) + (line_index ? line_index[line] : line) * line_stride +
           (depth_index ? depth_index[k] : k) * depth_stride;
  }
};

// What is added to the sums before they are rounded.
struct Epilogue {
  const float* bias = nullptr;
  bool accumulate = false;  // what `out` already holds
};

// out = epilogue(left · right), summed in float32 and rounded once. The rows of `out` are dense.
struct Product {
  Operand left, right;
  Index rows, columns, depth;
  void* out;
  Index out_stride;
  DType dtype, out_dtype;
  Epilogue epilogue = {};
};

enum class Kernel { panels, dot, axpy };

// How a product will run. Its output is cut into `down` × `across` blocks, each of which is one task.
struct Plan {
  Kernel kernel;
  const char* reason;
  Index down, across;
  Index depth;          // that a block sums at a time
  bool sums_in_output;  // and not in scratch memory
};

// Only the cut depends on `threads`, and no result does.
Plan plan(const Product& product, Index threads);

// Computes products whose outputs do not overlap, on all threads. Their bits do not depend on the thread count.
void multiply(std::span<const Product> products);

// The address of `tensor[index]`.
TW_INLINE void* item_address(const Tensor& tensor, Index index) {
  return tensor.as<char>() + index * tensor.stride(0) * item_size(tensor.dtype);
}

}  // namespace tw::TW_ISA
