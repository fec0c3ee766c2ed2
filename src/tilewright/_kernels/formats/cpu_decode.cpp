// Expands packed values. A row goes through in chunks, whose scales and unpacked codes stay in the L1 cache.
#include "lookup.h"
#include "packed.h"

namespace tw::TW_ISA {
namespace {

constexpr Index kChunk = 1024, kPaddedChunk = kChunk + 2 * kVectorBytes;
constexpr Index kEndlessBlock = Index{1} << 60;

// target[i] = convert(source[i]), in whole vectors. The source's own end is not passed.
template <class Byte, class Convert>
TW_INLINE void widen_bytes(const Byte* source, Index count, float* target, Convert convert) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) store(target + i, convert(load_bytes(source + i)));
  if (i == count) return;
  Byte rest[kLanes] = {};
  std::memcpy(rest, source + i, count - i);
  store(target + i, convert(load_bytes(rest)));
}

// `count`, or more if that makes whole vectors and the tensor has them: a partial load is slow.
TW_INLINE Index blocks_to_read(const Packed& packed, Index start, Index count) {
  return std::min(round_up(count, kLanes), packed.all_blocks - start);
}

// A byte for each of `count` codes of 4 or 6 bits. Reads and writes up to 32 bytes too many.
void unpack_codes(const Packed& packed, const uint8_t* stream, Index count, uint8_t* codes) {
  if (packed.element.bits == 4) {
    const bool high_first = packed.high_first;
    for (Index i = 0; i < count; i += 32) {
      const Bytes16 pairs = read_bytes<Bytes16>(stream + i / 2);
      Bytes16 a = pairs & 15, b = pairs >> 4;
      if (high_first) std::swap(a, b);
      write_bytes(codes + i, __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23));
      write_bytes(codes + i + 16,
                  __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31));
    }
    return;
  }
  for (Index i = 0; i < count; i += 16, stream += 12) {
    const Bytes16 bytes = read_bytes<Bytes16>(stream);
    const Bits16 groups =
        (Bits16)__builtin_shufflevector(bytes, bytes, 0, 1, 2, 2, 3, 4, 5, 5, 6, 7, 8, 8, 9, 10, 11, 11);
    const Bits16 pairs = (groups & 0xfff) | (groups << 4 & 0x0fff0000);
    write_bytes(codes + i, (pairs & 0x003f003f) | (pairs << 2 & 0x3f003f00));
  }
}

// At most kChunk columns. `elements(codes, zero point)` gives a vector of them, before any scale.
template <class T, class Elements>
__attribute__((noinline)) void decode_chunks(const Packed& packed, const Region region, T* target, Index pitch,
                                             const Elements elements) {
  const Index count = region.columns, block = packed.block, bits = packed.element.bits;
  const Index first_block = region.column / block, first_end = block - region.column % block;
  const Index blocks = (region.column + count - 1) / block - first_block + 1, bytes = ceil_div(count * bits, 8);
  // Otherwise a block's last vector runs into the next block, which then writes over it.
  const bool whole_vectors = (count | block | region.column) % kLanes == 0;
  const Index ahead = region.rows > 1 ? 8 * packed.row_bytes : 2048;

  alignas(64) uint8_t stream[kPaddedChunk], unpacked[kPaddedChunk];
  alignas(64) float block_scales[kPaddedChunk], zero_points[kPaddedChunk];
  alignas(64) T copy[kPaddedChunk];
  for (Index row = region.row; row < region.row + region.rows; ++row, target += pitch) {
    const uint8_t* codes = packed.codes_at(row, region.column);
    for (Index line = 0; line < bytes + 63; line += 64) __builtin_prefetch(codes + ahead + line, 0, 2);
    if (!whole_vectors || count % 32 || bits == 6) codes = static_cast<uint8_t*>(std::memcpy(stream, codes, bytes));
    if (bits < 8) unpack_codes(packed, codes, count, unpacked), codes = unpacked;
    widen_block_scales(packed, row, first_block, blocks, block_scales);
    const bool shifted = packed.zero_points;
    if (shifted) widen_zero_points(packed, row, first_block, blocks, zero_points);

    const Vec scale = splat(packed.scale_of(row));
    T* values = whole_vectors ? target : copy;
    for (Index index = 0, i = 0, end = first_end; index < blocks; ++index, i = end, end += block) {
      const Vec block_scale = splat(block_scales[index]), zero_point = shifted ? splat(zero_points[index]) : Vec{};
      const auto value = [&](Index at) TW_LAMBDA { return elements(codes + at, zero_point) * block_scale * scale; };
      const Index last = std::min(end, count);
      for (; i + kLanes < last; i += 2 * kLanes) store_pair(values + i, value(i), value(i + kLanes));
      if (i >= last) continue;
      T pair[2 * kLanes];
      store_pair(pair, value(i), Vec{});
      std::memcpy(values + i, pair, sizeof pair / 2);
    }
    if (!whole_vectors) std::memcpy(target, copy, count * sizeof(T));
  }
}

template <class T> void decode_chunks(const Packed& packed, const Region& region, T* target, Index pitch) {
  const auto with = [&](auto elements) { decode_chunks(packed, region, target, pitch, elements); };
  const Element element = packed.element;
  if (packed.kind == Packed::Kind::integer) {
    with([zero = splat(packed.zero)](const uint8_t* codes, Vec zero_point)
             TW_LAMBDA { return to_floats(load_bytes(reinterpret_cast<const int8_t*>(codes))) - (zero_point + zero); });
  } else if (element.bits == 4) {
    with([table = FloatTable(packed.table)](const uint8_t* codes, Vec) TW_LAMBDA { return table[load_bytes(codes)]; });
  } else if (element.bits == 6) {
    with([element](const uint8_t* codes, Vec) TW_LAMBDA { return element.decode(load_bytes(codes)); });
  } else {
    with([element, has_infinity = packed.has_infinity](const uint8_t* codes, Vec)
             TW_LAMBDA { return element.decode_float8(load_bytes(codes), has_infinity); });
  }
}

void dequantize(const Tensor& values, Index first_row, Index first_column, const Packed& packed) {
  Index rows = values.rows(), width = values.size(-1);
  if (!rows || !width) return;
  advise_huge_pages(values);
  // Whole rows that need no padding count as one long row.
  if (!packed.scale_stride && width * packed.element.bits == packed.row_bytes * 8 &&
      (!packed.block_scales || width == packed.row_blocks * packed.block)) {
    width *= std::exchange(rows, 1);
  }
  const Index per_row = ceil_div(width, kChunk), item = item_size(values.dtype);
  parallel_for(rows * per_row, std::min(width, kChunk), [&](Index begin, Index end) {
    for (Index i = begin; i < end;) {
      const Index row = i / per_row, column = i % per_row * kChunk;
      const Region region{first_row + row, per_row > 1 ? 1 : end - i, first_column + column,
                          std::min((end - i) * kChunk, width - column)};
      decode(packed, region, values.dtype, values.as<char>() + (row * width + column) * item, width);
      i += region.rows * ceil_div(region.columns, kChunk);
    }
  });
}

}  // namespace

Packed::Packed(const Argument* arguments)
    : element(arguments[6].integer, arguments[7].integer, arguments[8].integer, arguments[9].real,
              arguments[10].integer) {
  const Tensor &codes = arguments[0].tensor, &scale = arguments[1].tensor, &blocks = arguments[2].tensor;
  data = codes.as<uint8_t>(), rows = codes.ndim > 1 ? codes.size(-2) : 1, row_bytes = codes.size(-1);
  scales = scale.as<float>(), scale_stride = scale.numel() > 1;
  block_scales = blocks.as<char>(), block_dtype = blocks.dtype, row_blocks = blocks ? blocks.size(-1) : 0;
  zero_points = arguments[3].tensor.as<int8_t>();
  all_blocks = blocks ? blocks.numel() : 0;
  block = block_dtype == DType::u8 || row_blocks > 1 ? arguments[4].integer : kEndlessBlock;
  int8_activations = arguments[5].integer;
  has_infinity = arguments[11].integer;
  kind = static_cast<Kind>(arguments[12].integer);
  zero = arguments[13].integer;
  high_first = arguments[14].integer;
  for (int code = 0; code < 16; ++code) table[code] = kind == Kind::table ? arguments[15 + code].real : code - zero;
  if (kind != Kind::small_float) return;
  for (int code = 0; code < 16; code += kLanes) store(table + code, element.decode((Bits)lane_numbers() + code));
}

Packed Packed::matrix(Index index) const {
  const Index row = index * rows;
  Packed one = *this;
  one.data += row * row_bytes;
  one.scales += row * scale_stride;
  if (block_scales) one.block_scales += row * row_blocks * item_size(block_dtype);
  one.all_blocks -= row * row_blocks;
  if (zero_points) one.zero_points += row * row_blocks;
  return one;
}

void decode(const Packed& packed, const Region& region, DType dtype, void* target, Index pitch) {
  with_float_type(dtype, [&]<class T>(T) {
    for (Index done = 0; done < region.columns; done += kChunk) {
      const Region chunks{region.row, region.rows, region.column + done, std::min(kChunk, region.columns - done)};
      decode_chunks(packed, chunks, static_cast<T*>(target) + done, pitch);
    }
  });
}

void widen_block_scales(const Packed& packed, Index row, Index first, Index count, float* target) {
  if (!packed.block_scales) return store(target, splat(1.f));
  const Index start = row * packed.row_blocks + first;
  count = blocks_to_read(packed, start, count);
  if (packed.block_dtype == DType::u8) {
    const uint8_t* codes = reinterpret_cast<const uint8_t*>(packed.block_scales) + start;
    if (packed.block == kNvBlock)
      return widen_bytes(codes, count, target, [](Bits code) TW_LAMBDA { return decode_block_scales<kNvBlock>(code); });
    return widen_bytes(codes, count, target, [](Bits code) TW_LAMBDA { return decode_block_scales<kMxBlock>(code); });
  }
  with_float_type(packed.block_dtype, [&]<class T>(T) {
    const T* source = reinterpret_cast<const T*>(packed.block_scales) + start;
    for_each_vector(count, [=](Index i, auto lanes) TW_LAMBDA { store(target + i, load(source + i, lanes)); });
  });
}

void widen_zero_points(const Packed& packed, Index row, Index first, Index count, float* target) {
  const Index start = row * packed.row_blocks + first;
  widen_bytes(packed.zero_points + start, blocks_to_read(packed, start, count), target,
              [zero = packed.zero](Ints points) TW_LAMBDA { return to_floats(points - zero); });
}

TW_EXPORT(dequantize);

}  // namespace tw::TW_ISA
