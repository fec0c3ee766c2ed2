// Turns the step's projections into products, and runs together those that do not wait for each other.
#pragma once

#include <deque>
#include <list>

#include "_kernels/dropout/hash.h"
#include "cpu_rows.h"

namespace tw::TW_ISA::decoding {

class Products {
 public:
  explicit Products(std::span<const Row> rows) : rows_(rows) {}

  // out[:, column:] = epilogue(x · matrixᵀ), for one of a stack. Row i of `x` is its row `chosen[i]`, if that is given.
  void add(const Values& x, const int32_t* chosen, const Matrix& matrix, Index item, const Values& out, Index column,
           Epilogue epilogue = {}) {
    Operand left{x.data, x.width, 1, chosen};
    if (matrix.permutation) left = {permuted(x, chosen, out.rows, matrix.permutation + item * x.width), x.width, 1};
    const Operand right =
        matrix.dense ? Operand{item_address(matrix.dense, item), x.width, 1}
                     : packed_right(item ? &items_.emplace_back(matrix.packed->matrix(item)) : &*matrix.packed, true);
    waiting_.push_back(
        {left, right, out.rows, matrix.outputs, x.width, out.at(0, column), out.width, x.dtype, out.dtype, epilogue});
  }

  void run() {
    multiply(waiting_);
    waiting_.clear(), items_.clear();
    rooms_used_ = 0;
  }

  void project(const Values& x, const Joint& joint, const Values& out) {
    // Adapters are read as they are stored, so it is `x` that takes their dtype. They go first, being hard to share
    // out.
    std::vector<Values> lows;
    size_t most_adapters = 0;
    Values cast = x;
    for (const Projection& part : joint.parts) {
      most_adapters = std::max(most_adapters, part.adapters.size());
      for (const Adapter& adapter : part.adapters) {
        if (cast.dtype != adapter.a.dtype) cast = converted(x, 1, adapter.a.dtype, spare());
        add_dense(adapter.seed ? dropped(cast, adapter) : cast, adapter.a,
                  lows.emplace_back(spare().floats(x.rows, adapter.a.size(0))), 0, {});
      }
    }
    for (Index column = 0; const Projection& part : joint.parts) {
      float* bias = part.bias ? spare().floats(1, part.matrix.outputs).floats(0) : nullptr;
      if (bias) widen_vector(part.bias, part.matrix.outputs, 0, 0, bias);
      add(x, nullptr, part.matrix, 0, out, std::exchange(column, column + part.matrix.outputs), {.bias = bias});
    }
    for (size_t number = 0; number < most_adapters; ++number) {
      multiply(waiting_);
      waiting_.clear();
      for (Index column = 0, first = 0; const Projection& part : joint.parts) {
        if (number < part.adapters.size()) {
          const Adapter& adapter = part.adapters[number];
          const Values low = converted(lows[first + number], adapter.scale, adapter.b.dtype, spare());
          add_dense(low, adapter.b, out, column, {.accumulate = true});
        }
        column += part.matrix.outputs, first += part.adapters.size();
      }
    }
    run();
  }

 private:
  // It holds until `run`.
  Room& spare() { return rooms_used_++ < rooms_.size() ? rooms_[rooms_used_ - 1] : rooms_.emplace_back(); }

  void add_dense(const Values& x, const Tensor& weight, const Values& out, Index column, Epilogue epilogue) {
    waiting_.push_back({{x.data, x.width, 1},
                        {weight.data, x.width, 1},
                        x.rows,
                        weight.size(0),
                        x.width,
                        out.at(0, column),
                        out.width,
                        x.dtype,
                        out.dtype,
                        epilogue});
  }

  static Values converted(const Values& x, float factor, DType dtype, Room& room) {
    const Values result = room.values(dtype, x.rows, x.width);
    for_each_row(x, [&](Index row) { convert(x.at(row), x.dtype, x.width, factor, result.at(row), dtype); });
    return result;
  }

  Values dropped(const Values& x, const Adapter& adapter) {
    using dropout::mix;
    const Values result = spare().values(x.dtype, x.rows, x.width);
    const int64_t* seed = adapter.seed.as<int64_t>();
    with_float_type(x.dtype, [&]<class T>(T) {
      for_each_row(x, [&](Index row) {
        const uint32_t word = mix<uint32_t>(mix<uint32_t>(seed[0] + rows_[row].slot) + rows_[row].length);
        const T* source = static_cast<const T*>(x.at(row));
        T* target = static_cast<T*>(result.at(row));
        for_each_vector(x.width, [=, first = seed[1], threshold = adapter.threshold](Index i, auto lanes) TW_LAMBDA {
          const Ints bits = (Ints)(mix(mix((Bits)lane_numbers() + static_cast<uint32_t>(first + i)) ^ word) >> 8);
          store(target + i, bits >= threshold ? load(source + i, lanes) : Vec{}, lanes);
        });
      });
    });
    return result;
  }

  // The permutation was whole when the step was bound. Should it have changed since, it still reads inside the row.
  const void* permuted(const Values& x, const int32_t* chosen, Index rows, const int32_t* permutation) {
    const Values result = spare().values(x.dtype, rows, x.width);
    with_float_type(x.dtype, [&]<class T>(T) {
      for_each_row(result, [&](Index row) {
        const T* source = static_cast<const T*>(x.at(chosen ? chosen[row] : row));
        T *target = static_cast<T*>(result.at(row)), nan;
        store_one(&nan, kNaN);
        for (uint32_t i = 0, width = x.width; i < width; ++i) {
          const uint32_t column = permutation[i];
          target[i] = column < width ? source[column] : nan;
        }
      });
    });
    return result.data;
  }

  const std::span<const Row> rows_;
  std::vector<Product> waiting_;
  std::list<Packed> items_;
  std::deque<Room> rooms_;
  size_t rooms_used_ = 0;
};

}  // namespace tw::TW_ISA::decoding
