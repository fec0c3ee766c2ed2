// A matrix in one of the formats, for other kernels to read. cpu.cpp defines `decode`.
#pragma once

#include "element.h"

namespace tw::TW_ISA {

// Every format's blocks and bytes end at a multiple of this many elements.
constexpr Index kWholeBlocks = 32;

struct Packed {
  const uint8_t* data;
  const uint8_t* block_scales;
  float scale;
  Index row_bytes, row_blocks;
  Element element;
  bool has_infinity;
  int block;
};

// Writes `count` values of a row as `dtype`, from a column that is a multiple of kWholeBlocks.
void decode(const Packed& packed, Index row, Index column, Index count, DType dtype, void* target);

}  // namespace tw::TW_ISA
