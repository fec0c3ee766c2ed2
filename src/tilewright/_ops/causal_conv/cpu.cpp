// The causal convolution. A task walks one block of channels down one run of tokens. It widens each input once, into a
// ring that stays in the first cache with the block's weights.
#include <array>

#include "_kernels/norms/shared.h"
#include "_kernels/sequences/bounds.h"

namespace tw::TW_ISA {
namespace {

constexpr int kWidest = 32;
constexpr Index kBlock = 512, kPitch = kBlock + 16;  // rows of scratch must not share cache sets
// Runs cut a line on which each sequence follows a head of kHead places: what it costs to start one, even an empty one.
constexpr Index kRun = 256, kHead = 4;
constexpr Index kTokensAhead = 4;  // to prefetch

// `count` elements of any floating dtype, `stride` apart from `offset` on, as float32; zeros for None.
void read(const Tensor& source, Index offset, Index stride, Index count, float* target) {
  if (!source) return (void)std::fill_n(target, count, 0.f);
  with_float_type(source.dtype, [&]<class T>(T) {
    T gathered[kBlock];
    const T* values = source.as<T>() + offset;
    if (stride != 1) {
      for (Index i = 0; i < count; ++i) gathered[i] = values[i * stride];
      values = gathered;
    }
    for_each_vector(count, [=](Index i, auto lanes) TW_LAMBDA { store(target + i, load(values + i, lanes), lanes); });
  });
}

void write(const float* values, Index count, const Tensor& target, Index offset, Index stride = 1) {
  with_float_type(target.dtype, [&]<class T>(T) {
    T narrowed[kBlock];
    T *first = target.as<T>() + offset, *dense = stride == 1 ? first : narrowed;
    for_each_vector(count, [=](Index i, auto lanes) TW_LAMBDA { store(dense + i, load(values + i, lanes), lanes); });
    for (Index i = 0; stride != 1 && i < count; ++i) first[i * stride] = narrowed[i];
  });
}

// What a run holds of one sequence. Tokens count from the sequence's start, and its initial state lies before 0.
struct Piece {
  Index sequence, length, begin, end;
  bool owns_states;
};

struct Problem {
  const Tensor &x, &weight, &bias, &initial;
  const bool packed, silu;
  const sequences::Bounds bounds;
  const Index tokens = x.rows(), channels = x.size(2), width = weight.size(1), blocks = ceil_div(channels, kBlock);
  const Index places = tokens + kHead * bounds.count(), runs = ceil_div(places, kRun);

  // Where a sequence starts in x, or in a tensor of its shape.
  Index offset(const Tensor& tensor, Index sequence) const {
    return packed ? bounds[sequence] * tensor.stride(1) : sequence * tensor.stride(0);
  }
  Index state_offset(Index sequence, Index row) const { return (sequence * (width - 1) + row) * channels; }
};

// One run and one block. `kWidth` is the width, or 0 if that is known only at run time.
template <class T, int kWidth> struct Task {
  using Ring = std::array<float*, kWidth ? kWidth : kWidest>;  // rows of scratch, oldest first

  const Problem& problem;
  const Index run, column, count = std::min(kBlock, problem.channels - column);
  float* const scratch;  // the taps, the bias, the ring of inputs, and the backward's ring of gradients
  const bool streaming;
  Ring ring;

  static constexpr Index scratch_size(Index width) { return (3 * width + 1) * kPitch; }

  Task(const Problem& problem, Index index, float* scratch, bool streaming)
      : problem(problem),
        run(index / problem.blocks),
        column(index % problem.blocks * kBlock),
        scratch(scratch),
        streaming(streaming) {
    for (int tap = 0; tap < width(); ++tap) {
      read(problem.weight, column * width() + tap, width(), count, scratch + tap * kPitch);
      ring[tap] = scratch + (width() + 1 + tap) * kPitch;
    }
    read(problem.bias, column, 1, count, scratch + width() * kPitch);
  }

  TW_INLINE int width() const { return kWidth ? kWidth : static_cast<int>(problem.width); }
  TW_INLINE float* gradients(int slot) const { return ring[slot] + width() * kPitch; }
  TW_INLINE void turn_ring() {
    for (int slot = 1; slot < width(); ++slot) std::swap(ring[slot - 1], ring[slot]);
  }

  // Calls body(piece) for each sequence that the run touches, and writes zeros to `result` for its tokens in none.
  template <class Body> void for_each_piece(const Tensor& result, Body body) const {
    const sequences::Bounds& bounds = problem.bounds;
    const Index from = run * kRun, to = from + kRun, heads = kHead * bounds.count();
    const auto place = [&](Index sequence) { return bounds[sequence] + kHead * sequence; };
    Index sequence = 0;
    for (Index after = bounds.count(); sequence < after;) {
      const Index middle = (sequence + after) / 2;
      place(middle + 1) <= from ? sequence = middle + 1 : after = middle;
    }
    for (; sequence < bounds.count() && place(sequence) < to; ++sequence) {
      const Index length = bounds[sequence + 1] - bounds[sequence], first = place(sequence) + kHead;
      const auto within = [&](Index at) { return std::clamp<Index>(at - first, 0, length); };
      body(Piece{sequence, length, within(from), within(to), from <= place(sequence)});
    }
    const auto clear = [&](Index begin, Index end) {
      for (Index token = begin; token < end; ++token)
        std::fill_n(result.as<T>() + token * problem.channels + column, count, T{});
    };
    clear(from, std::min(to, bounds[0]));
    clear(std::max(from - heads, bounds[bounds.count()]), std::min(to - heads, problem.tokens));
  }

  void read_input(Index sequence, Index token, float* target) const {
    const Tensor &x = problem.x, &state = problem.initial;
    if (token >= 0) return read(x, problem.offset(x, sequence) + token * x.stride(1) + column, 1, count, target);
    if (!state) return read(state, 0, 1, count, target);
    const Index offset = sequence * state.stride(0) + (token + width() - 1) * state.stride(1);
    read(state, offset + column * state.stride(2), state.stride(2), count, target);
  }

  // Leaves the ring's newest row free for `token` itself.
  void read_inputs_before(Index sequence, Index token) const {
    for (int slot = 0; slot < width() - 1; ++slot) read_input(sequence, token - (width() - 1) + slot, ring[slot]);
  }

  TW_INLINE T* row_of(const Tensor& tensor, Index sequence, Index token) const {
    return tensor.as<T>() + problem.offset(tensor, sequence) + token * tensor.stride(1) + column;
  }

  // Adds `value` to the ring, and gives what the activation sees.
  static TW_INLINE Vec convolve(const Ring& ring, const float* taps, int width, Index i, Vec value, auto lanes) {
    Vec sum = load(taps + width * kPitch + i, lanes);
#pragma GCC unroll 4
    for (int tap = 0; tap < width - 1; ++tap)
      sum = fma(load(ring[tap] + i, lanes), load(taps + tap * kPitch + i, lanes), sum);
    store(ring[width - 1] + i, value, cached(lanes));
    return fma(value, load(taps + (width - 1) * kPitch + i, lanes), sum);
  }

  // An input's gradient, once the ring holds those of the `width` sums that it was in. `newest` is the last of them.
  static TW_INLINE Vec spread(const Ring& ring, const float* taps, int width, Index i, Vec newest, auto lanes) {
    Vec sum = newest * load(taps + i, lanes);
#pragma GCC unroll 4
    for (int tap = 1; tap < width; ++tap)
      sum = fma(load(ring[width - 1 - tap] + width * kPitch + i, lanes), load(taps + tap * kPitch + i, lanes), sum);
    return sum;
  }

  static TW_INLINE void prefetch(const T* position, Index stride) {
    __builtin_prefetch(norms::beyond(position, kTokensAhead * stride), 0, 2);
  }

  void forward(const Tensor& y, const Tensor& final) {
    for_each_piece(y, [&](const Piece& piece) {
      for (int row = 0; final && piece.owns_states && row < width() - 1; ++row) {
        read_input(piece.sequence, piece.length - (width() - 1) + row, ring[0]);
        write(ring[0], count, final, problem.state_offset(piece.sequence, row) + column);
      }
      read_inputs_before(piece.sequence, piece.begin);
      for (Index token = piece.begin; token < piece.end; ++token, turn_ring()) {
        const T* source = row_of(problem.x, piece.sequence, token);
        T* target = row_of(y, piece.sequence, token);
        const auto step = [=, ring = ring, taps = scratch, given = width(), silu = problem.silu,
                           stride = problem.x.stride(1)](Index i, auto lanes) TW_LAMBDA {
          prefetch(source + i, stride);
          const Vec sum = convolve(ring, taps, kWidth ? kWidth : given, i, load(source + i, lanes), lanes);
          store(target + i, norms::activated(sum, silu), lanes);
        };
        for_each_vector(count, streaming, step);
      }
    });
  }

  // Takes in one token. Unless they are null, `sums` get its terms of the taps' and the bias's gradients, and `target`
  // the gradient of the oldest input in the ring.
  void backward_step(const T* source, const T* incoming, Index incoming_stride, float* sums, T* target) const {
    const auto step = [=, ring = ring, taps = scratch, given = width(), silu = problem.silu,
                       stride = problem.x.stride(1)](Index i, auto lanes) TW_LAMBDA {
      const int width = kWidth ? kWidth : given;
      prefetch(source + i, stride), prefetch(incoming + i, incoming_stride);
      const Vec sum = convolve(ring, taps, width, i, load(source + i, lanes), lanes);
      const Vec grad = silu ? norms::through_silu(load(incoming + i, lanes), sum) : load(incoming + i, lanes);
      store(ring[width - 1] + width * kPitch + i, grad, cached(lanes));
      if (target) store(target + i, spread(ring, taps, width, i, grad, lanes), lanes);
      if (!sums) return;
#pragma GCC unroll 4
      for (int tap = 0; tap < width; ++tap) {
        float* dtap = sums + tap * kPitch + i;
        store(dtap, fma(grad, load(ring[tap] + i, lanes), load(dtap, lanes)), cached(lanes));
      }
      store(sums + width * kPitch + i, grad + load(sums + width * kPitch + i, lanes), cached(lanes));
    };
    for_each_vector(count, streaming, step);
  }

  void backward(const Tensor& dy, const Tensor& dfinal, const Tensor& dx, const Tensor& dinitial, float* sums) {
    const int lag = width() - 1;
    if (sums) std::fill_n(sums, (width() + 1) * kPitch, 0.f);
    for_each_piece(dx, [&](const Piece& piece) {
      const Index sequence = piece.sequence;
      read_inputs_before(sequence, piece.begin);
      for (int slot = 0; slot < lag; ++slot) std::fill_n(gradients(slot), count, 0.f);
      for (Index token = piece.begin; token < piece.end + lag; ++token, turn_ring()) {
        const Index input = token - lag;  // whose gradient is now complete
        if (token < piece.length) {
          backward_step(row_of(problem.x, sequence, token), row_of(dy, sequence, token), dy.stride(1),
                        token < piece.end ? sums : nullptr,
                        input >= piece.begin ? row_of(dx, sequence, input) : nullptr);
        } else {
          std::fill_n(gradients(lag), count, 0.f);
        }
        // What is left is the inputs in the two states.
        if (input < 0 ? !(dinitial && piece.owns_states) : input < piece.begin || token < piece.length) continue;
        float result[kBlock];
        const Index last = problem.state_offset(sequence, token - piece.length) + column;
        read(token < piece.length ? Tensor{} : dfinal, last, 1, count, result);
        for_each_vector(count, [&](Index i, auto lanes) {
          const Vec own = spread(ring, scratch, width(), i, load(gradients(lag) + i, lanes), lanes);
          store(result + i, own + load(result + i, lanes), lanes);
        });
        if (input < 0) write(result, count, dinitial, problem.state_offset(sequence, token) + column);
        else write(result, count, dx, row_of(dx, sequence, input) - dx.as<T>());
      }
    });
  }
};

// Calls body(task, its index) for every run and block.
template <class Body> void for_each_task(const Problem& problem, const Tensor& result, Body body) {
  const bool streaming = prepare_output(result);
  const Index cost = std::min(problem.places, kRun) * std::min(problem.channels, kBlock);
  const auto run = [&]<class T, int kWidth>() {
    parallel_for(problem.runs * problem.blocks, cost, [&](Index begin, Index end) {
      Buffer<float> scratch(Task<T, kWidth>::scratch_size(problem.width));
      for (Index index = begin; index < end; ++index)
        body(Task<T, kWidth>(problem, index, scratch.data(), streaming), index);
      finish_streaming();
    });
  };
  with_float_type(problem.x.dtype, [&]<class T>(T) {
    switch (problem.width) {
      case 2: return run.template operator()<T, 2>();
      case 3: return run.template operator()<T, 3>();
      case 4: return run.template operator()<T, 4>();
      default: return run.template operator()<T, 0>();
    }
  });
}

Problem describe(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& initial,
                 const Tensor& cu_seqlens, bool silu) {
  if (weight.size(1) > kWidest) fail_value("causal_conv1d: the kernels take widths up to %d", kWidest);
  return {x, weight, bias, initial, bool(cu_seqlens), silu, {"causal_conv1d", cu_seqlens, x.size(0), x.size(1)}};
}

void causal_conv1d_forward(Tensor x, Tensor weight, Tensor bias, Tensor initial, Tensor cu_seqlens, Tensor y,
                           Tensor final, bool silu) {
  for_each_task(describe(x, weight, bias, initial, cu_seqlens, silu), y,
                [&](auto task, Index) { task.forward(y, final); });
}

// Each task has its own partial sums, and the tasks do not depend on the thread count.
void causal_conv1d_backward(Tensor dy, Tensor dfinal, Tensor x, Tensor weight, Tensor bias, Tensor initial,
                            Tensor cu_seqlens, Tensor dx, Tensor dweight, Tensor dbias, Tensor dinitial, bool silu) {
  const Problem problem = describe(x, weight, bias, initial, cu_seqlens, silu);
  const Index rows = dweight || dbias ? problem.width + 1 : 0, task_size = rows * kPitch;
  Buffer<float> partials(problem.runs * problem.blocks * task_size);
  for_each_task(problem, dx, [&](auto task, Index index) {
    task.backward(dy, dfinal, dx, dinitial, rows ? &partials[index * task_size] : nullptr);
  });
  parallel_for(problem.blocks * rows, problem.runs * kBlock, [&](Index begin, Index end) {
    for (Index index = begin; index < end; ++index) {
      const Index column = index / rows * kBlock, tap = index % rows,
                  count = std::min(kBlock, problem.channels - column);
      const Index shape[] = {count}, strides[] = {1};
      float total[kBlock];
      sum_partials(problem.runs ? &partials[index * kPitch] : nullptr, problem.runs, problem.blocks * task_size,
                   {total, DType::f32, 1, shape, strides});
      if (tap < problem.width && dweight) write(total, count, dweight, column * problem.width + tap, problem.width);
      if (tap == problem.width && dbias) write(total, count, dbias, column);
    }
  });
}

TW_EXPORT(causal_conv1d_forward);
TW_EXPORT(causal_conv1d_backward);

}  // namespace
}  // namespace tw::TW_ISA
