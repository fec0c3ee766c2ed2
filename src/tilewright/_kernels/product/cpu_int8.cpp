// Many rows on integer dot products. The left operand is rounded once, and streams past one panel of the right operand
// at a time, which stays in the L1 cache. A panel's lanes are columns, so a group's sums need no reduction.
#include "cpu_int8.h"

#include <vector>

#include "_kernels/simd/amx.h"

namespace tw::TW_ISA {

#ifdef TW_ISA_portable

const char* why_not_int8(const Product&) { return "the portable kernels have no integer dot products"; }
Index int8_group(const Packed&) { return 0; }
const char* int8_instructions(const Packed&, Kernel) { return ""; }
Plan plan_int8_panels(const Product&, Index) { return {}; }
void multiply_int8_panels(std::span<const Block>) {}

#else

namespace {

constexpr int kPanelColumns = 2 * kLanes;
constexpr bool kManyRegisters = kLanes != 8;  // enough for a tile's float sums beside its integer ones
constexpr int kRowsInTile = kManyRegisters ? 6 : 4;
constexpr Index kScalesSpan = 4 * kRun;  // a panel's scales are gathered for this much of K at once
constexpr Index kSpanBlocks = kScalesSpan / kSmallestGroup + 1;
constexpr Index kMostRows = 512, kSummedColumns = 128, kPitch = kSummedColumns + 16;
constexpr Index kSlabValues = 1 << 20;       // a task's left rows stay in a large L2 cache
constexpr Index kMostRoundedRuns = 1 << 15;  // 24 MiB, for all threads

using SumsRow = Vec[kPitch / kLanes];

bool uses_amx(const Packed& packed) { return has_amx() && int8_group(packed) >= 32; }
Index row_multiple(const Packed& packed) { return uses_amx(packed) ? 2 * kAmxSide : kRowsInTile; }

struct Panel {
  // [step][vector]: a step is four along K. Where bytes are split, high nibbles follow all the low ones.
  alignas(64) Bits codes[2][kRun / 4][2];
  Vec scales[kSpanBlocks + kLanes][2], zeros[kSpanBlocks + kLanes][2];
  float lines[kPanelColumns][kSpanBlocks + 2 * kLanes];
  int block_of_group[kRun / kSmallestGroup];
  Index groups, steps_in_group;
};
static_assert(sizeof(Panel) <= sizeof(Scratch::packed_right));

// For `count` blocks from `first` on.
void gather_scales(const Packed& packed, Index column, Index columns, Index first, Index count, Panel& panel) {
  const auto gather = [&](auto widen, auto adjust, Vec(*target)[2]) TW_LAMBDA {
    for (Index j = 0; j < columns; ++j) {
      float* line = panel.lines[j];
      widen(packed, column + j, first, count, line);
      for (Index i = 0; i < count; i += kLanes) store(line + i, adjust(load(line + i), column + j));
    }
    pack_panels_along<kPanelColumns>(panel.lines[0], std::size(panel.lines[0]), columns, round_up(count, kLanes),
                                     reinterpret_cast<float*>(target));
  };
  const float step = IntegerCodes::step(packed), zero = IntegerCodes::zero(packed);
  gather(
      widen_block_scales, [&](Vec scales, Index row) { return scales * (packed.scale_of(row) * step); }, panel.scales);
  if (packed.zero_points) gather(widen_zero_points, [=](Vec points, Index) { return points + zero; }, panel.zeros);
}

template <bool kSplitsBytes>
void pack_codes(const Packed& packed, Index column, Index columns, Index k, Index size_k, Panel& panel) {
  const IntegerCodes integers(packed);
  const bool nibbles = packed.element.bits == 4;
  const Index bytes = nibbles ? ceil_div(size_k, 2) : size_k, row_bytes = packed.row_bytes;
  for (int vector = 0; vector < 2; ++vector) {
    const Index count = columns - vector * kLanes;
    const uint8_t* source = packed.codes_at(column + vector * kLanes, k);
    for (Index byte = 0; byte < bytes; byte += kVectorBytes) {
      Vec words[kLanes];
      if (count >= kLanes && byte + kVectorBytes <= bytes) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) words[i] = read_bytes<Vec>(source + i * row_bytes + byte);
      } else {
        Bits edge[kLanes] = {};
        for (Index i = 0; i < std::min<Index>(count, kLanes); ++i)
          edge[i] = load_codes(source + i * row_bytes + byte, bytes - byte);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) words[i] = (Vec)edge[i];
      }
      transpose(words);
      if (nibbles) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          panel.codes[0][byte / 2 + 2 * i][vector] = integers.of_nibbles(integers.low_nibbles((Bits)words[i]));
          panel.codes[0][byte / 2 + 2 * i + 1][vector] = integers.of_nibbles(integers.high_nibbles((Bits)words[i]));
        }
      } else {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          const Bits codes = integers.of_bytes((Bits)words[i]);
          panel.codes[0][byte / 4 + i][vector] = kSplitsBytes ? integers.low_nibbles(codes) : codes;
          if (kSplitsBytes) panel.codes[1][byte / 4 + i][vector] = integers.high_nibbles(codes);
        }
      }
    }
  }
}

// One column's part of the run that starts at `k`, and with the first run of a span, its scales.
TW_INLINE void prefetch_run(const Packed& packed, Index column, Index k, bool starts_span) {
  for (Index byte = 0; byte < kRun * packed.element.bits / 8; byte += 64)
    __builtin_prefetch(packed.codes_at(column, k) + byte, 0, 2);
  if (starts_span) prefetch_blocks(packed, column, k / packed.block, kScalesSpan / packed.block + 1);
}

// One block's scales and zeros, for a panel's two vectors of columns.
template <bool kZeroPoints> struct GroupScales {
  Vec scales[2], zeros[2];

  TW_INLINE GroupScales(const Panel& panel, int block)
      : scales{panel.scales[block][0], panel.scales[block][1]}, zeros{panel.zeros[block][0], panel.zeros[block][1]} {}

  // Adds one row's integer sums over a group to its float sums.
  TW_INLINE void add(Ints dots, Vec scale, Vec offset, int vector, Vec* sums) const {
    const Vec scaled = fma(to_floats(dots), scale, kZeroPoints ? offset * zeros[vector] : offset);
    sums[vector] = fma(scaled, scales[vector], sums[vector]);
  }
  TW_INLINE void add(const Ints (&dots)[2], const RoundedRun& row, Index group, Vec* sums) const {
    const Vec offset = splat(row.offsets[group]), scale = splat(row.scales[group]);
#pragma GCC unroll 2
    for (int vector = 0; vector < 2; ++vector) add(dots[vector], scale, offset, vector, sums);
  }
};

// sums[row][i] = add(sums[row][i], weights(step, i), the row's activations), over `steps`, a multiple of 4.
template <class Sum, class Weights, class Add>
TW_INLINE void add_steps(Sum (&sums)[kRowsInTile][2], const RoundedRun* left, Index first, Index steps, Weights weights,
                         Add add) {
  Index four = first;
  do {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Bits a = weights(four + i, 0), b = weights(four + i, 1);
#pragma GCC unroll 8
      for (int row = 0; row < kRowsInTile; ++row) {
        const Bits activations = Bits{} + read_bytes<uint32_t>(left[row].values + 4 * (four + i));
        sums[row][0] = add(sums[row][0], a, activations);
        sums[row][1] = add(sums[row][1], b, activations);
      }
    }
  } while ((four += 4) < first + steps);
}

enum class Dots { fused, paired, split };

template <Dots kDots, bool kZeroPoints, class Row>
TW_INLINE void add_groups(const RoundedRun* left, const Panel& panel, Row* sums) {
  const Index steps = panel.steps_in_group, groups = panel.groups;
  const auto whole = [&](Index step, int vector) TW_LAMBDA { return panel.codes[0][step][vector]; };
  for (Index group = 0; group < groups; ++group) {
    // Or the compiler keeps the float sums in registers, and spills the others.
    if (!kManyRegisters) asm volatile("" ::: "memory");
    const int block = panel.block_of_group[group];
    if constexpr (kDots == Dots::fused) {
      Ints dots[kRowsInTile][2] = {};
      add_steps(dots, left, group * steps, steps, whole, [](Ints sum, Bits weights, Bits activations) TW_LAMBDA {
        return add_byte_dots(sum, weights, activations);
      });
      const GroupScales<kZeroPoints> scales(panel, block);
#pragma GCC unroll 8
      for (int row = 0; row < kRowsInTile; ++row) scales.add(dots[row], left[row], group, sums[row]);
    }
#ifdef TW_PAIRED_DOTS
    // int8_group keeps these within 16 bits.
    const auto add = [](PairSums sum, Bits weights, Bits activations) TW_LAMBDA {
      sum += pair_sums(weights, activations);
      asm("" : "+v"(sum));  // or the compiler reorders the additions, and runs out of registers
      return sum;
    };
    if constexpr (kDots == Dots::paired) {
      PairSums pairs[kRowsInTile][2] = {};
      add_steps(pairs, left, group * steps, steps, whole, add);
      const GroupScales<kZeroPoints> scales(panel, block);
#pragma GCC unroll 8
      for (int row = 0; row < kRowsInTile; ++row)
        scales.add({add_pairs(pairs[row][0], 1), add_pairs(pairs[row][1], 1)}, left[row], group, sums[row]);
    } else if constexpr (kDots == Dots::split) {
      // Even one pair of whole bytes' products could saturate, so their nibbles are multiplied apart.
#pragma GCC unroll 2
      for (int vector = 0; vector < 2; ++vector) {
        PairSums pairs[kRowsInTile][2] = {};
        add_steps(
            pairs, left, group * steps, steps,
            [&](Index step, int half) TW_LAMBDA { return panel.codes[half][step][vector]; }, add);
        const GroupScales<kZeroPoints> scales(panel, block);
#pragma GCC unroll 8
        for (int row = 0; row < kRowsInTile; ++row) {
          scales.add(add_pairs(pairs[row][0], 1) + add_pairs(pairs[row][1], 16), splat(left[row].scales[group]),
                     splat(left[row].offsets[group]), vector, sums[row]);
        }
      }
    }
#endif
  }
}

template <Dots kDots, bool kZeroPoints>
__attribute__((noinline)) void multiply_byte_tile(const RoundedRun* left, const Panel& panel, float* sums) {
  if constexpr (kManyRegisters) {
    Tile<kRowsInTile, 2> tile;
    tile.for_each([=](int row, int column, Vec& sum) TW_LAMBDA { sum = load(sums + row * kPitch + column); });
    add_groups<kDots, kZeroPoints>(left, panel, tile.sums);
    tile.for_each([=](int row, int column, Vec sum) TW_LAMBDA { store(sums + row * kPitch + column, sum); });
  } else {
    add_groups<kDots, kZeroPoints>(left, panel, reinterpret_cast<SumsRow*>(sums));
  }
}

#ifdef TW_AMX
// 32 rows. The vector units scale one group's sums while the matrix unit makes the next one's.
template <bool kZeroPoints>
__attribute__((noinline)) void multiply_amx_tile(const RoundedRun* left, const Panel& panel, float* sums) {
  constexpr Index kLeftPitch = sizeof(RoundedRun) / 4;
  const Index steps = panel.steps_in_group, groups = panel.groups;
  alignas(64) Ints dots[2 * kAmxSide][2];
  for (Index group = 0; group <= groups; ++group) {
    if (group < groups) {
      zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
      for (Index step = group * steps; step < (group + 1) * steps; step += kAmxSide) {
        load_tile<4>(left[0].values + 4 * step, kLeftPitch);
        load_tile<6>(&panel.codes[0][step][0], kPanelColumns);
        add_tile_byte_product<0, 4, 6>();
        load_tile<7>(&panel.codes[0][step][1], kPanelColumns);
        add_tile_byte_product<1, 4, 7>();
        load_tile<5>(left[kAmxSide].values + 4 * step, kLeftPitch);
        add_tile_byte_product<2, 5, 6>();
        add_tile_byte_product<3, 5, 7>();
      }
    }
    if (group > 0) {
      const int block = panel.block_of_group[group - 1];
      const GroupScales<kZeroPoints> scales(panel, block);
#pragma GCC unroll 4
      for (int row = 0; row < 2 * kAmxSide; ++row) {
        __builtin_prefetch(left[row].values + 4 * steps * (group + 1));
        scales.add(dots[row], left[row], group - 1, reinterpret_cast<SumsRow*>(sums)[row]);
      }
    }
    if (group == groups) return;
    store_tile<0>(&dots[0][0], kPanelColumns), store_tile<1>(&dots[0][1], kPanelColumns);
    store_tile<2>(&dots[kAmxSide][0], kPanelColumns), store_tile<3>(&dots[kAmxSide][1], kPanelColumns);
  }
}
#endif

// Some rows of one product. They are rounded as [run along K][row], with zeros up to whole tiles.
struct Slab {
  const Block* whole;
  Index row, rows, padded_rows, first_run;
};

void multiply_slab(const Slab& slab, const RoundedRun* left, Index first_column, Index end_column) {
  const Product& p = *slab.whole->product;
  const Packed& packed = *p.right.packed;
  const Index group = int8_group(packed), tile_rows = row_multiple(packed);
  const bool splits = packed.element.bits == 8 && !has_fused_dots();
  void (*multiply_tile)(const RoundedRun*, const Panel&, float*) = nullptr;
  const auto choose = [&]<Dots kDots>() {
    multiply_tile = packed.zero_points ? multiply_byte_tile<kDots, true> : multiply_byte_tile<kDots, false>;
  };
  with_byte_dots([&](auto fused) {
    if constexpr (fused) choose.template operator()<Dots::fused>();
    else splits ? choose.template operator()<Dots::split>() : choose.template operator()<Dots::paired>();
  });
#ifdef TW_AMX
  if (uses_amx(packed)) multiply_tile = packed.zero_points ? multiply_amx_tile<true> : multiply_amx_tile<false>;
  const AmxScope amx(std::min(group / 4, kAmxSide));
#endif

  Scratch& scratch = thread_scratch();
  static_assert(round_up(kMostRows, kRowsInTile) * kPitch * sizeof(float) <= sizeof scratch.sums);
  Panel& panel = *reinterpret_cast<Panel*>(scratch.packed_right);
  panel.steps_in_group = group / 4;
  const Index columns_with_tile = ceil_div(kPanelColumns, slab.padded_rows / tile_rows);
  for (Index start = first_column; start < end_column; start += kSummedColumns) {
    const Index end = std::min(end_column, start + kSummedColumns);
    std::fill_n(scratch.sums, slab.padded_rows * kPitch, 0.f);
    for (Index column = start; column < end; column += kPanelColumns) {
      const Index columns = std::min<Index>(kPanelColumns, end - column);
      for (Index k = 0, first_block = 0; k < p.size_k; k += kRun) {
        const Index size_k = std::min(kRun, p.size_k - k);
        if (k % kScalesSpan == 0) {
          first_block = k / packed.block;
          const Index last_block = (std::min(p.size_k, k + kScalesSpan) - 1) / packed.block;
          gather_scales(packed, column, columns, first_block, last_block - first_block + 1, panel);
        }
        panel.groups = ceil_div(size_k, group);
        for (Index i = 0, block = k / packed.block; i < panel.groups; ++i) {
          block += k + i * group >= (block + 1) * packed.block;
          panel.block_of_group[i] = block - first_block;
        }
        (splits ? pack_codes<true> : pack_codes<false>)(packed, column, columns, k, size_k, panel);
        const RoundedRun* runs = left + k / kRun * slab.padded_rows;
        // The next panel is fetched a little with each tile: all at once, the processor would wait for it.
        const Index next_k = k + kRun < p.size_k ? k + kRun : 0, next_column = next_k ? column : column + kPanelColumns;
        for (Index row = 0, fetched = 0; row < slab.rows; row += tile_rows) {
          for (const Index some = std::min<Index>(fetched + columns_with_tile, kPanelColumns); fetched < some;
               ++fetched)
            prefetch_run(packed, next_column + fetched, next_k, next_k % kScalesSpan == 0);
          multiply_tile(runs + row, panel, scratch.sums + row * kPitch + (column - start));
        }
      }
    }
    for (Index row = 0; row < slab.rows; ++row)
      finish_row(p, slab.row + row, start, end - start, scratch.sums + row * kPitch);
  }
}

void multiply_slabs(std::span<const Slab> slabs, Index runs) {
  struct Task {
    const Slab* slab;
    Index begin, end;
  };
  constexpr Index kRowsToRound = 8;
  std::vector<Task> rows, columns;
  for (const Slab& slab : slabs) {
    const Index size = slab.whole->columns, most = slab.whole->plan->block_columns;
    for (Index i = 0; i < slab.padded_rows; i += kRowsToRound)
      rows.push_back({&slab, i, std::min(slab.padded_rows, i + kRowsToRound)});
    for (Index j = 0; j < size; j += most) columns.push_back({&slab, j, std::min(size, j + most)});
  }
  const Buffer<RoundedRun> rounded(runs);
  parallel_tasks(rows.size(), [&](Index task) {
    const auto [slab, begin, end] = rows[task];
    const Product& p = *slab->whole->product;
    for (Index row = begin; row < end; ++row) {
      for (Index k = 0; k < p.size_k; k += kRun) {
        RoundedRun& run = rounded[slab->first_run + k / kRun * slab->padded_rows + row];
        if (row < slab->rows) round_run(p, slab->row + row, k, run);
        else run = {};
      }
    }
  });
  parallel_tasks(columns.size(), [&](Index task) {
    const auto [slab, begin, end] = columns[task];
    multiply_slab(*slab, rounded.data() + slab->first_run, begin, end);
  });
}

}  // namespace

const char* why_not_int8(const Product& p) {
  const Packed& packed = *p.right.packed;
#ifndef TW_PAIRED_DOTS
  if (!has_fused_dots()) return "this CPU has no integer dot products";
#endif
  if (p.right.k_stride != 1) return "only a forward rounds them";
  const bool is_e2m1 = packed.kind == Packed::Kind::small_float && packed.element.bits == 4;
  if (packed.kind != Packed::Kind::integer && !is_e2m1) return "this format's elements are not small integers";
  return packed.block % kSmallestGroup ? "the group size is no multiple of 16" : "";
}

Index int8_group(const Packed& packed) {
  // Without fused dot products, half a group's products share 16 bits: 16 × 15 × 127 fits, and so does 8 × 24 × 127.
  const Index most = has_fused_dots() ? 128 : packed.kind == Packed::Kind::integer ? 32 : 16;
  return std::min(most, packed.block & -packed.block);
}

const char* int8_instructions(const Packed& packed, Kernel kernel) {
  if (kernel == Kernel::int8_panels && uses_amx(packed)) return "AMX";
  return has_fused_dots() ? kFusedDotsName : "byte multiplies";
}

void round_run(const Product& p, Index row, Index k, RoundedRun& run) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Packed& packed = *p.right.packed;
  const Index size_k = std::min(kRun, p.size_k - k), group = int8_group(packed);
  const float zero = packed.zero_points ? 1.f : IntegerCodes::zero(packed);
  alignas(64) float values[kRun];
  widen_left(p, row, k, size_k, values);
  std::fill(values + round_up(size_k, kLanes), values + kRun, 0.f);

  // kLanes groups at a time: once their vectors are transposed, each group's reduction is one lane's.
  const Index groups = ceil_div(size_k, group);
  for (Index first = 0; first < groups; first += kLanes) {
    const Index count = std::min<Index>(kLanes, groups - first);
    const auto reduce_groups = [&](auto term, auto merge) TW_LAMBDA {
      Vec totals[kLanes];
      for (Index index = 0; index < kLanes; ++index) {
        Vec total{};
        for (Index i = 0; index < count && i < group; i += kLanes)
          total = merge(total, term(values + (first + index) * group + i, index));
        totals[index] = total;
      }
      transpose(totals);
#pragma GCC unroll 16
      for (int i = 1; i < kLanes; ++i) totals[0] = merge(totals[0], totals[i]);
      return totals[0];
    };
    // As integers, so that a NaN is the largest.
    const Vec largest = reduce_groups([](const float* some, Index) TW_LAMBDA { return abs(load(some)); },
                                      [](Vec a, Vec b) TW_LAMBDA { return (Vec)max((Ints)a, (Ints)b); });
    // Rounded up to eight bits, a scale keeps the offset exact, which cancels most of a group's sum.
    const Vec step = max(largest * (1.f / 127), splat(0x1p-126f));
    const Vec scales = (Vec)(((Bits)step + 0xff00) & 0xffff0000) + largest * 0.f, inverses = 1.f / scales;
    const Vec sums = reduce_groups(
        [&](float* some, Index index) TW_LAMBDA {
          const Vec rounded = fma(load(some), splat(inverses[index]), splat(kRounder));
          store(some, rounded);
          return rounded - kRounder;
        },
        [](Vec a, Vec b) TW_LAMBDA { return a + b; });
    store(run.scales + first, scales);
    store(run.offsets + first, sums * -zero * scales);
  }
  const Index written = round_up(groups, kLanes);
  std::fill(run.scales + written, std::end(run.scales), 0.f);
  const Bytes nibble_order = byte_table([](int i) { return i / 8 * 8 + i % 4 * 2 + i / 4 % 2; });
  for (Index i = 0; i < kRun; i += kVectorBytes) {
    const auto part = [&](int index) TW_LAMBDA { return read_bytes<Bits>(values + i + index * kLanes); };
    const Bytes bytes = low_bytes(part(0), part(1), part(2), part(3));
    write_bytes(run.values + i, packed.element.bits == 4 ? shuffle_bytes(bytes, nibble_order) : bytes);
  }
}

Plan plan_int8_panels(const Product& p, Index threads) {
  constexpr Index kTasksPerThread = 4;
  const Index most_rows = std::clamp<Index>(kSlabValues / std::max<Index>(p.size_k, 1) / 32 * 32, 64, kMostRows);
  const Index rows =
      round_up(ceil_div(std::max<Index>(p.rows, 1), ceil_div(p.rows, most_rows)), row_multiple(*p.right.packed));
  const Index share = ceil_div(std::max<Index>(p.columns, 1), kTasksPerThread * threads);
  const Index columns = std::min(round_up(share, kPanelColumns), 4 * kSummedColumns);
  return {.kernel = Kernel::int8_panels,
          .reason = "there are enough rows to repay packing the right operand",
          .blocks_m = ceil_div(p.rows, rows),
          .blocks_n = ceil_div(p.columns, columns),
          .block_rows = std::min(rows, p.rows),
          .block_columns = std::min(columns, p.columns),
          .block_k = kRun};
}

void multiply_int8_panels(std::span<const Block> products) {
  std::vector<Slab> slabs;
  Index runs = 0;
  for (const Block& whole : products) {
    const Product& p = *whole.product;
    for (Index row = 0; row < p.rows; row += whole.plan->block_rows) {
      const Index rows = std::min(whole.plan->block_rows, p.rows - row),
                  padded = round_up(rows, row_multiple(*p.right.packed));
      const Index needed = padded * ceil_div(p.size_k, kRun);
      if (runs && runs + needed > kMostRoundedRuns) multiply_slabs(slabs, std::exchange(runs, 0)), slabs.clear();
      slabs.push_back({&whole, row, rows, padded, runs});
      runs += needed;
    }
  }
  multiply_slabs(slabs, runs);
}

#endif

}  // namespace tw::TW_ISA
