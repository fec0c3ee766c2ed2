// Products whose left operand is rounded to int8, a group at a time, so that integer dot products can serve.
// A group adds (Σ code × activation - zero × Σ activation) × the activations' scale × the weights' scale.
#pragma once

#include "_kernels/formats/lookup.h"
#include "_kernels/simd/byte_dots.h"
#include "cpu_blocks.h"

namespace tw::TW_ISA {

// cpu_int8.cpp defines these.
const char* why_not_int8(const Product& product);  // empty if it can be
Index int8_group(const Packed& packed);            // how many activations share a scale
const char* int8_instructions(const Packed& packed, Kernel kernel);
Plan plan_int8_panels(const Product& product, Index threads);
void multiply_int8_panels(std::span<const Block> products);  // each block is a whole product

constexpr Index kRun = 512, kSmallestGroup = 16;

// A part of a left row. For 4-bit weights, each eight values are in the order of a word's low nibbles, then its high.
struct RoundedRun {
  alignas(64) int8_t values[kRun];
  float scales[kRun / kSmallestGroup];  // one for each group: NaN if any value was not finite
  float
      offsets[kRun / kSmallestGroup];  // -scale × the values' sum, times the weights' zero unless they have zero points
};

// Zeros follow the row's end.
void round_run(const Product& product, Index row, Index k, RoundedRun& run);

#ifndef TW_ISA_portable

// Turns packed bytes into what the dot products take: weight = (code - zero - zero point) × step.
class IntegerCodes {
 public:
  static constexpr int kTableZero = 12;  // twice E2M1's values are the integers up to this

  TW_INLINE explicit IntegerCodes(const Packed& packed)
      : is_table_(packed.kind != Packed::Kind::integer),
        table_(is_table_ ? byte_table([&](int code) { return int(2 * packed.table[code]) + kTableZero; }) : Bytes{}) {}

  static TW_INLINE float zero(const Packed& packed) {
    return packed.kind != Packed::Kind::integer ? kTableZero : packed.element.bits == 8 ? kByteBias : packed.zero;
  }
  static TW_INLINE float step(const Packed& packed) { return packed.kind == Packed::Kind::integer ? 1.f : 0.5f; }

  static TW_INLINE Bits of_bytes(Bits bytes) { return bytes ^ kByteBias * 0x01010101u; }
  static TW_INLINE Bits low_nibbles(Bits bytes) { return bytes & 0x0f0f0f0f; }
  static TW_INLINE Bits high_nibbles(Bits bytes) { return bytes >> 4 & 0x0f0f0f0f; }
  TW_INLINE Bits from_table(Bits nibbles) const { return (Bits)shuffle_bytes(table_, (Bytes)nibbles); }
  TW_INLINE Bits of_nibbles(Bits nibbles) const { return is_table_ ? from_table(nibbles) : nibbles; }

 private:
  bool is_table_;
  Bytes table_;
};

// Calls body(std::bool_constant<whether to use add_byte_dots>).
template <class Body> TW_INLINE void with_byte_dots(Body&& body) {
#ifdef TW_PAIRED_DOTS
  if (!has_fused_dots()) return body(std::false_type{});
#endif
  body(std::true_type{});
}

// The first `count` bytes, which may be more than a vector holds, and zeros after them.
TW_INLINE Bits load_codes(const uint8_t* source, Index count) {
  if (count >= kVectorBytes) return read_bytes<Bits>(source);
  uint8_t padded[kVectorBytes] = {};
  std::memcpy(padded, source, count);
  return read_bytes<Bits>(padded);
}

#endif

}  // namespace tw::TW_ISA
