// Rows of plain float8. As float8.py hands them over, E4M3 is DType::u8 and E5M2 is DType::i8.
#pragma once

#include "element.h"
#include "halves.h"
#include "packing.h"

namespace tw::TW_ISA {

TW_INLINE bool is_float8(DType dtype) { return dtype == DType::u8 || dtype == DType::i8; }

template <bool kE5M2> struct Float8 {
  static TW_INLINE Element element() { return kE5M2 ? Element{8, 2, 15, 57344.f, 0x7f} : e4m3(); }

  // 2 × kLanes values.
  static TW_INLINE std::pair<Vec, Vec> decode(const uint8_t* codes) {
#ifdef TW_ISA_portable
    return {element().decode_float8(load_bytes(codes), kE5M2),
            element().decode_float8(load_bytes(codes + kLanes), kE5M2)};
#else
    const auto [first, second] = AsHalves(element(), kE5M2).template decode<8>(codes);
    if constexpr (kE5M2) return {first, second};
    return {first * AsHalves::unit(element()), second * AsHalves::unit(element())};
#endif
  }

  // Widens a row into float or BFloat16, which hold it exactly, with zeros up to a whole vector's bytes.
  template <class T> static TW_INLINE void widen_row(const uint8_t* codes, Index count, T* target) {
    Index i = 0;
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
      const auto [first, second] = decode(codes + i);
      store(target + i, first), store(target + i + kLanes, second);
    }
    if (i == count) return;
    uint8_t padded[2 * kLanes] = {};
    std::memcpy(padded, codes + i, count - i);
    const auto [first, second] = decode(padded);
    store(target + i, first);
    if (sizeof(T) == 2 || i + kLanes < count) store(target + i + kLanes, second);
  }

  // Rounds value_at(i, lanes) to nearest even, and saturates.
  template <class Values> static TW_INLINE void store_row(uint8_t* target, Index count, Values value_at) {
    const auto code_at = [=](Index i, auto lanes) TW_LAMBDA { return element().encode(value_at(i, lanes)); };
    Index i = 0;
    for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
      write_bytes(target + i, low_bytes(code_at(i, Full{}), code_at(i + kLanes, Full{}),
                                        code_at(i + 2 * kLanes, Full{}), code_at(i + 3 * kLanes, Full{})));
    }
    if (i == count) return;
    Bits rest[4] = {};
    for_each_vector(count - i, [&](Index j, auto lanes) TW_LAMBDA { rest[j / kLanes] = code_at(i + j, lanes); });
    const Bytes codes = low_bytes(rest[0], rest[1], rest[2], rest[3]);
    std::memcpy(target + i, &codes, count - i);
  }
};

template <class Body> TW_INLINE void with_float8(DType dtype, Body&& body) {
  dtype == DType::i8 ? body(Float8<true>{}) : body(Float8<false>{});
}

// A row of any floating dtype, float8 included, from value_at(i, lanes).
template <class Values> TW_INLINE void store_row(DType dtype, void* target, Index count, Values value_at) {
  if (is_float8(dtype))
    return with_float8(dtype, [&](auto format) { format.store_row(static_cast<uint8_t*>(target), count, value_at); });
  with_float_type(dtype, [&]<class T>(T) {
    for_each_vector(
        count, [=](Index i, auto lanes) TW_LAMBDA { store(static_cast<T*>(target) + i, value_at(i, lanes), lanes); });
  });
}

}  // namespace tw::TW_ISA
