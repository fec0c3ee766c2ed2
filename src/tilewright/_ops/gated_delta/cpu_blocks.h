// Products and transposes of blocks that are one chunk tall, in the nearest cache.
#pragma once

#include "_kernels/simd/gemm.h"

namespace tw::TW_ISA::delta {

// The work within a chunk grows with its length, and so does the rounding error of its triangular system.
constexpr int kChunk = 16;
// Two chunks side by side: what belongs to the keys, then what belongs to the queries.
constexpr int kPair = 2 * kChunk;
// Whatever has a column for each of V's is stored as panels of this many columns.
constexpr int kPanel = std::max(2 * kLanes, 16);
constexpr int kBlock = kChunk * kPanel;

// Rows of bytes that are `stride` apart.
struct Rows {
  char* first;
  Index stride, bytes, count;
  DType dtype = DType::f32;
  template <class T> T* row(Index index) const { return reinterpret_cast<T*>(first + index * stride); }
};

// A head's rows lie pages apart, where no hardware prefetcher follows them, and asking for a chunk's at once would
// stall. So they wait here, and each tile of a product asks for a few cache lines.
class Prefetcher {
 public:
  void expect(const Rows& rows) {
    if (rows.count > 0 && rows.bytes > 0 && end_ - next_ < kCapacity) queue_[end_++ % kCapacity] = rows;
  }
  void expect(const float* values, Index count) {
    expect({reinterpret_cast<char*>(const_cast<float*>(values)), 0, count * 4, 1});
  }
  void clear() { next_ = end_, done_ = 0; }

  // Asks for up to `bursts` times kBurst bytes.
  TW_INLINE void fetch(int bursts) {
    for (; bursts > 0 && next_ != end_; --bursts) {
      Rows& rows = queue_[next_ % kCapacity];
#pragma GCC unroll 4
      for (int line = 0; line < kBurst; line += 64)
        __builtin_prefetch(rows.first + std::min(done_ + line, rows.bytes - 1), 0, 2);
      if ((done_ += kBurst) < rows.bytes) continue;
      done_ = 0;
      if (--rows.count) rows.first += rows.stride;
      else ++next_;
    }
  }

 private:
  static constexpr int kBurst = 256;
  static constexpr size_t kCapacity = 32;
  Rows queue_[kCapacity];
  size_t next_ = 0, end_ = 0;
  Index done_ = 0;  // bytes of the next row
};

// A product of kChunk rows, in tiles of even height. add(tile, row, column) adds to the tile that starts there, and
// finish(row, column, sum) gets each vector.
template <int Columns, int Row = 0, class Add, class Finish> TW_INLINE void multiply(Add add, Finish finish) {
  constexpr int kVectors = std::min(Columns / kLanes, kTileVectors), kLeft = kChunk - Row;
  constexpr int kRows = ceil_div(kLeft, ceil_div(kLeft, kTileRows * kTileVectors / kVectors));
  // Tiles of one height share their code.
  constexpr int kEnd = kLeft % kRows ? Row + kRows : kChunk;
#pragma GCC unroll 1
  for (int top = Row; top < kEnd; top += kRows) {
#pragma GCC unroll 1
    for (int left = 0; left < Columns; left += kVectors * kLanes) {
      Tile<kRows, kVectors> tile{};
      add(tile, top, left);
      tile.for_each([&](int row, int column, Vec sum) TW_LAMBDA { finish(top + row, left + column, sum); });
    }
  }
  if constexpr (kEnd < kChunk) multiply<Columns, kEnd>(add, finish);
}

// `add` for multiply: Σ left[row · RowStride + step · StepStride] · right[step · Pitch + column].
template <int RowStride, int StepStride, int Pitch>
TW_INLINE auto product(const float* left, const float* right, Index steps, Prefetcher& ahead) {
  return [=, &ahead](auto& tile, int row, int column) TW_LAMBDA {
    ahead.fetch(steps > kPair ? 2 : 1);
    tile.add_product(left + row * RowStride, RowStride, StepStride, right + column, Pitch, steps);
  };
}

// `finish` for multiply.
template <int Pitch> TW_INLINE auto into(float* target) {
  return [=](int row, int column, Vec sum) TW_LAMBDA { store(target + row * Pitch + column, sum); };
}
template <int Pitch> TW_INLINE auto onto(float* target) {
  return [=](int row, int column, Vec sum)
             TW_LAMBDA { store(target + row * Pitch + column, load(target + row * Pitch + column) + sum); };
}

// Calls put(i, vector) on each column of the square whose rows are get(i).
template <class Get, class Put> TW_INLINE void transpose_square(Get get, Put put) {
  Vec vectors[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) vectors[i] = get(i);
  transpose(vectors);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) put(i, vectors[i]);
}

// target[column][row] = source[row][column], for kChunk rows.
template <int Columns, int SourcePitch, int TargetPitch> void transpose_block(const float* source, float* target) {
  for (int row = 0; row < kChunk; row += kLanes) {
    for (int column = 0; column < Columns; column += kLanes) {
      transpose_square([=](int i) TW_LAMBDA { return load(source + (row + i) * SourcePitch + column); },
                       [=](int i, Vec value) TW_LAMBDA { store(target + (column + i) * TargetPitch + row, value); });
    }
  }
}

// panels[panel][row][column] = factor · rows[row][panel · kPanel + column], and zeros up to `height` rows.
inline void load_panels(const Rows& rows, Index height, float factor, float* panels) {
  with_float_type(rows.dtype, [=]<class T>(T) {
    const Index width = rows.bytes / sizeof(T);
    for (Index row = 0; row < height; ++row) {
      const T* source = rows.row<T>(row < rows.count ? row : 0);
      const Index count = row < rows.count ? width : 0;
      for (Index first = 0; first < width; first += kPanel) {
#pragma GCC unroll 4
        for (int i = 0; i < kPanel; i += kLanes)
          store(panels + first * height + row * kPanel + i, load_up_to(source + first + i, count - first - i) * factor);
      }
    }
  });
}

inline void store_panels(const float* panels, Index height, float factor, const Rows& rows) {
  with_float_type(rows.dtype, [=]<class T>(T) {
    const Index width = rows.bytes / sizeof(T);
    for (Index row = 0; row < rows.count; ++row) {
      T* target = rows.row<T>(row);
      for (Index first = 0; first < width; first += kPanel) {
#pragma GCC unroll 4
        for (int i = 0; i < kPanel; i += kLanes)
          store_up_to(target + first + i, load(panels + first * height + row * kPanel + i) * factor, width - first - i);
      }
    }
  });
}

// target[column][row] = rows[row][column] at a pitch of kPair, and zeros up to kChunk rows and `depth` columns.
inline void load_transposed(const Rows& rows, Index depth, float* target) {
  with_float_type(rows.dtype, [=]<class T>(T) {
    const Index width = rows.bytes / sizeof(T);
    for (int row = 0; row < kChunk; row += kLanes) {
      for (Index column = 0; column < depth; column += kLanes) {
        const auto put = [=](int i, Vec value) TW_LAMBDA { store(target + (column + i) * kPair + row, value); };
        if (row + kLanes <= rows.count && column + kLanes <= width) {
          transpose_square([=](int i) TW_LAMBDA { return load(rows.row<T>(row + i) + column); }, put);
          continue;
        }
        Vec edge[kLanes] = {};
        for (int i = 0; i < std::min<Index>(kLanes, rows.count - row); ++i)
          edge[i] = load_up_to(rows.row<T>(row + i) + column, width - column);
        transpose_square([&](int i) TW_LAMBDA { return edge[i]; }, put);
      }
    }
  });
}

inline void store_transposed(const float* source, const Rows& rows) {
  with_float_type(rows.dtype, [=]<class T>(T) {
    const Index width = rows.bytes / sizeof(T);
    for (int row = 0; row < rows.count; row += kLanes) {
      for (Index column = 0; column < width; column += kLanes) {
        const auto get = [=](int i) TW_LAMBDA { return load(source + (column + i) * kPair + row); };
        if (row + kLanes <= rows.count && column + kLanes <= width) {
          transpose_square(get, [=](int i, Vec value) TW_LAMBDA { store(rows.row<T>(row + i) + column, value); });
          continue;
        }
        Vec edge[kLanes];
        transpose_square(get, [&](int i, Vec value) TW_LAMBDA { edge[i] = value; });
        for (int i = 0; i < std::min<Index>(kLanes, rows.count - row); ++i)
          store_up_to(rows.row<T>(row + i) + column, edge[i], width - column);
      }
    }
  });
}

// Σ a[row] · b[row] in each lane, over a multiple of four rows.
template <int PitchA, int PitchB> TW_INLINE Vec column_dots(const float* a, const float* b, Index rows) {
  Vec sums[4] = {};
  for (Index row = 0; row < rows; row += 4) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) sums[i] = fma(load(a + (row + i) * PitchA), load(b + (row + i) * PitchB), sums[i]);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

}  // namespace tw::TW_ISA::delta
