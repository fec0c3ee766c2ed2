// A matrix in one of the formats, or a stack of them, for other kernels to read. cpu_decode.cpp defines the rest.
#pragma once

#include "element.h"

namespace tw::TW_ISA {

// Mirrors Operand in operand.py. As an exported kernel's parameter, it takes `*packed_arguments(operand)`.
struct Packed {
  enum class Kind { small_float, integer, table };
  static constexpr std::string_view kLetters = "TTTTiiiiiriiiiirrrrrrrrrrrrrrrr";

  explicit Packed(const Argument* arguments);

  // One of a stack.
  Packed matrix(Index index) const;

  TW_INLINE const uint8_t* codes_at(Index row, Index column) const {
    return data + row * row_bytes + (column * element.bits >> 3);
  }
  TW_INLINE float scale_of(Index row) const { return scales[row * scale_stride]; }

  const uint8_t* data;
  const float* scales;
  const char* block_scales;   // or null
  const int8_t* zero_points;  // or null
  DType block_dtype;          // u8 for NVFP4's and MX's codes
  Index rows, row_bytes, row_blocks, scale_stride;
  Index all_blocks;       // from `block_scales` to its end
  Index block;            // where a row has no more than one float block scale, longer than any row
  bool int8_activations;  // a product may round its left operand to int8
  Element element;
  bool has_infinity;
  Kind kind;
  int zero;
  bool high_first;
  float table[16];  // the value of each 4-bit code of any kind, less `zero`
};

// The first column is a multiple of 4.
struct Region {
  Index row, rows, column, columns;
};

// Writes a region's values as `dtype`, in rows that are `pitch` elements apart.
void decode(const Packed& packed, const Region& region, DType dtype, void* target, Index pitch);

// Some of a row's block scales, or ones if it has none. Whole vectors are written, whose last lanes may hold anything.
void widen_block_scales(const Packed& packed, Index row, Index first, Index count, float* target);
// Likewise its zero points, less `zero`. It must have them.
void widen_zero_points(const Packed& packed, Index row, Index first, Index count, float* target);

}  // namespace tw::TW_ISA
