// Rounding float32 vectors to a small float, and reading its codes back.
#pragma once

#include <bit>

#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA {

constexpr int32_t kExponentBits = 0x7f800000;

TW_INLINE Ints max(Ints a, Ints b) { return a > b ? a : b; }

// Mirrors Element in __init__.py.
class Element {
 public:
  const int bits, nan_code;
  const float largest;

  TW_INLINE Element(int bits, int mantissa, int bias, float largest, int nan_code)
      : bits(bits),
        nan_code(nan_code),
        largest(largest),
        dropped_(23 - mantissa),
        sign_(1 << (bits - 1)),
        smallest_normal_((128 - bias) << 23),
        rounder_offset_((dropped_ << 23) + ((-(128 - bias + dropped_) << mantissa) & 0xff)) {}

  TW_INLINE bool has_negative_zero() const { return nan_code != sign_; }
  TW_INLINE int exponent_bits() const { return bits - 1 - (23 - dropped_); }
  TW_INLINE int bias() const { return 128 - (smallest_normal_ >> 23); }
  TW_INLINE int largest_exponent() const { return (std::bit_cast<int32_t>(largest) >> 23) - 127; }

  // NaN stays NaN.
  TW_INLINE Vec round(Vec value) const {
    const Vec magnitude = min(splat(largest), abs(value)), rounder = rounder_for(magnitude);
    return copy_sign(magnitude + rounder - rounder, value) + (has_negative_zero() ? -0.f : 0.f);
  }

  // The code is the low byte of each lane. With kPlain there must be no NaN, and the format must have a negative zero.
  template <bool kPlain = false> TW_INLINE Bits encode(Vec value) const {
    const Vec magnitude = min(splat(largest), abs(value)), rounder = rounder_for(magnitude);
    const Bits unsigned_code = (Bits)(magnitude + rounder) + ((Bits)rounder >> dropped_);
    const Bits code = unsigned_code | ((Bits)((Ints)value >> 31) & sign_);
    if constexpr (kPlain) return code;
    const Bits zero_mended = (code & 0xff) == static_cast<uint32_t>(nan_code) ? Bits{} : code;
    return value != value ? Bits{} + (nan_code ? nan_code : sign_ - 1) : zero_mended;
  }

  // For finite codes.
  TW_INLINE Vec decode(Bits code) const {
    const Ints field = (Ints)((code & (sign_ - 1)) << dropped_);
    // A subnormal reads as one plus its fraction in the lowest binade, from which the one is then taken away.
    const Ints subnormal = field < (1 << 23);
    const Vec read = (Vec)(field + (smallest_normal_ - (1 << 23)) + (subnormal & (1 << 23)));
    return (Vec)((Bits)(read - (Vec)(subnormal & smallest_normal_)) | (code >> (bits - 1) << 31));
  }

  TW_INLINE Vec decode_float8(Bits code, bool has_infinity) const {
    const Vec value = decode(code);
    const Ints infinite = (Ints)(code & 0x7f) == (has_infinity ? 0x7c : -1);
    const Ints special = (abs(value) > largest) | ((Ints)code == nan_code);
    return special ? (infinite ? value * kInfinity : splat(kNaN)) : value;
  }

 private:
  // A number whose last place is the format's step at `magnitude`, so that adding it rounds to nearest even, and leaves
  // the count of steps in the sum's low bits. Its own low bits cancel its exponent's bias in `encode`.
  TW_INLINE Vec rounder_for(Vec magnitude) const {
    return (Vec)((Bits)max((Vec)((Ints)magnitude & kExponentBits), (Vec)(Ints{} + smallest_normal_)) + rounder_offset_);
  }

  const int32_t dropped_, sign_, smallest_normal_, rounder_offset_;
};

constexpr int kNvBlock = 16, kMxBlock = 32;

TW_INLINE Element e4m3() { return {8, 3, 7, 448.f, 0x7f}; }

template <int kBlock> TW_INLINE Vec decode_block_scales(Bits codes) {
  if constexpr (kBlock == kNvBlock) return e4m3().decode_float8(codes, false);
  return codes == 255 ? splat(kNaN) : (Vec)max((Ints)(codes << 23), Ints{} + (1 << 22));
}

}  // namespace tw::TW_ISA
