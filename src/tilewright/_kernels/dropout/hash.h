// The hash of __init__.py, on a word or a vector of them.
#pragma once

#include "_kernels/simd/vec.h"

namespace tw::TW_ISA::dropout {

template <class Word> TW_INLINE Word mix(Word word) {
  word = (word ^ (word >> 16)) * 0x85EBCA6Bu;
  word = (word ^ (word >> 13)) * 0xC2B2AE35u;
  return word ^ (word >> 16);
}

}  // namespace tw::TW_ISA::dropout
