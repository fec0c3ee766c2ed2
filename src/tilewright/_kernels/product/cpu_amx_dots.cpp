// Up to a few hundred bfloat16 rows times dense columns, on AMX. The product is made transposed, so that the matrix
// unit loads the columns just as they are stored, and only the rows are laid out.
#include "_kernels/simd/amx_gemm.h"
#include "cpu_blocks.h"

namespace tw::TW_ISA {

#ifdef TW_AMX

namespace {

constexpr Index kDepth = 2 * kAmxSide, kColumns = 2 * kAmxSide;
constexpr Index kPitch = kMostAmxDotRows + kLanes;  // of the transposed sums
static_assert((kBlockColumns + kColumns) * kPitch * sizeof(float) <= sizeof(Scratch::sums));

// kDepth of K for 16 rows, which are its lanes.
struct RowsTile {
  Vec pairs[kAmxSide];
};

void lay_out_rows(const Product& p, Index first, Index k, Index steps, RowsTile* tiles) {
  for (Index step = 0; step < steps; ++step) {
    Vec pairs[kAmxSide];
    for (Index i = 0; i < kAmxSide; ++i)
      pairs[i] = first + i < p.rows ? read_bytes<Vec>(p.left.at<BFloat16>(first + i, k + step * kDepth)) : Vec{};
    transpose(pairs);
    std::memcpy(tiles + step, pairs, sizeof pairs);
  }
}

// Fetches the next columns into the L2 cache, a few lines with each step.
struct Fetcher {
  const char* column;
  Index pitch, bytes, lines_in_step, byte = 0;

  TW_INLINE void step() {
    for (Index line = 0; line < lines_in_step; ++line) {
      __builtin_prefetch(column + byte, 0, 2);
      if ((byte += 64) == bytes) byte = 0, column += pitch;
    }
  }
};

// kColumns columns, times one tile of rows or two.
template <bool kTwo>
TW_INLINE void add_tiles(const BFloat16* columns, Index stride, const RowsTile* rows, Index steps, float* sums,
                         bool add, Fetcher& fetcher) {
  float* lower = sums + kAmxSide * kPitch;
  start_tile<0>(sums, kPitch, add), start_tile<1>(lower, kPitch, add);
  if (kTwo) start_tile<2>(sums + kAmxSide, kPitch, add), start_tile<3>(lower + kAmxSide, kPitch, add);
  for (Index step = 0; step < steps; ++step, columns += kDepth) {
    fetcher.step();
    load_tile<6>(rows + step, kAmxSide);
    load_tile<4>(columns, stride / 2), add_tile_product<0, 4, 6>();
    load_tile<5>(columns + kAmxSide * stride, stride / 2), add_tile_product<1, 5, 6>();
    if (kTwo) load_tile<7>(rows + steps + step, kAmxSide), add_tile_product<2, 4, 7>(), add_tile_product<3, 5, 7>();
  }
  store_tile<0>(sums, kPitch), store_tile<1>(lower, kPitch);
  if (kTwo) store_tile<2>(sums + kAmxSide, kPitch), store_tile<3>(lower + kAmxSide, kPitch);
}

}  // namespace

bool suits_amx_dots(const Product& p) {
  const bool dense = !p.right.packed && p.right.k_stride == 1 && p.right.mn_stride % 2 == 0 && !p.right.k_index;
  return p.dtype == DType::bf16 && p.rows > 4 && p.rows <= kMostAmxDotRows && p.columns >= kColumns && p.size_k &&
         p.size_k % kDepth == 0 && dense && is_k_major(p.left, p.size_k) && has_amx();
}

void multiply_amx_dots(const Block& block) {
  const Product& p = *block.product;
  Scratch& scratch = thread_scratch();
  const Index block_k = block.plan->block_k, row_tiles = ceil_div(p.rows, kAmxSide), stride = p.right.mn_stride;
  const PreparedLeft<RowsTile> prepared(block, row_tiles * block_k / kDepth, scratch);
  // The product's last columns start early, so that their tiles lie inside the operand.
  const auto start_of = [&](Index j) { return std::min(block.column + j, p.columns - kColumns); };
  const AmxScope amx;
  for (Index k = 0; k < p.size_k; k += block_k) {
    const Index steps = std::min(block_k, p.size_k - k) / kDepth;
    RowsTile* rows = prepared.part(k / block_k);
    for (Index tile = 0; tile < row_tiles && !prepared.ready; ++tile)
      lay_out_rows(p, tile * kAmxSide, k, steps, rows + tile * steps);
    for (Index j = 0; j < block.columns; j += kColumns) {
      const BFloat16* columns = p.right.at<BFloat16>(start_of(j), k);
      const bool is_last = j + kColumns >= block.columns;
      const BFloat16* next = is_last ? p.right.at<BFloat16>(start_of(0), k + block_k) : columns + kColumns * stride;
      const Index lines = is_last && k + block_k >= p.size_k ? 0 : ceil_div(kColumns, ceil_div(row_tiles, 2));
      Fetcher fetcher{reinterpret_cast<const char*>(next), 2 * stride, 64 * steps, lines};
      for (Index tile = 0; tile < row_tiles; tile += 2) {
        float* sums = scratch.sums + j * kPitch + tile * kAmxSide;
        if (tile + 1 < row_tiles) add_tiles<true>(columns, stride, rows + tile * steps, steps, sums, k > 0, fetcher);
        else add_tiles<false>(columns, stride, rows + tile * steps, steps, sums, k > 0, fetcher);
      }
    }
  }
  for (Index row = 0; row < p.rows; row += kAmxSide) {
    for (Index j = 0; j < block.columns; j += kColumns) {
      alignas(64) float lines[kAmxSide][kColumns];
      for (Index half = 0; half < kColumns; half += kAmxSide) {
        Vec sums[kAmxSide];
        for (Index i = 0; i < kAmxSide; ++i) sums[i] = load(scratch.sums + (j + half + i) * kPitch + row);
        transpose(sums);
        for (Index i = 0; i < kAmxSide; ++i) store(lines[i] + half, sums[i]);
      }
      const Index column = block.column + j, count = std::min(kColumns, block.columns - j);
      for (Index i = 0; i < std::min(kAmxSide, p.rows - row); ++i)
        finish_row(p, row + i, column, count, lines[i] + (column - start_of(j)));
    }
  }
}

#else

bool suits_amx_dots(const Product&) { return false; }
void multiply_amx_dots(const Block&) {}

#endif

}  // namespace tw::TW_ISA
