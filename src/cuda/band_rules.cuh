// What the band schedules compute. A schedule pads its tiles where entries are absent, which is safe for ordinary
// values. A rule notices the outputs that padding could have spoilt, and `exact` computes those from their own terms.
//
//   X, Cell, Result               an element of the left operand, a running output, a finished one
//   x_padding(), y_padding()
//   x_from(corner), y_from(corner)  functions from (line, k), counted from the corner, to an operand's element
//   start(own), step(cell, x, y, k), drain(cell), result(cell)
//   out_from(corner)              a function (row, column, result, shift) that stores, or returns false to ask for
//   `exact` exact                         a reduction, as in lines.cuh
#pragma once

#include "cuda/direct_marginals.cuh"
#include "cuda/reductions.cuh"

namespace sparring::cuda::band {

// Part of one matrix, with offsets that fit in an int.
template <class T>
struct Window {
  T* data;
  int row_stride, column_stride;

  __device__ __forceinline__ Window(const Matrices<T>& array, Position corner)
      : data(array.data + array.offset(corner.matrix, corner.row, corner.column)),
        row_stride(static_cast<int>(array.row_stride)),
        column_stride(static_cast<int>(array.column_stride)) {}
  __device__ __forceinline__ T& operator()(int row, int column) const {
    return data[row * row_stride + column * column_stride];
  }
};

template <class... Arrays>
bool fit_windows(const Arrays&... arrays) {
  return (... && (std::abs(arrays.row_stride) + std::abs(arrays.column_stride) < 1 << 21));
}

// The defaults: the operands of a product as they are, summed in ordinary arithmetic.
template <class T>
struct PlainRule {
  using Value = T;
  using X = T;
  using Result = T;
  struct Cell {
    T sum, total;
  };
  // Whether the schedule should pass `start` the element of `own_from`; watch the operands for `spoils`; and turn each
  // line into exp(line - its maximum), passing on the sum of the two maxima as the shift.
  static constexpr bool kReadsOwn = false;
  static constexpr bool kWatches = false;
  static constexpr bool kShiftsLines = false;

  Matrices<const T> x, y;  // y is transposed, so that both are lines by depth
  Layout out;

  __device__ static T x_padding() { return 0; }
  __device__ static T y_padding() { return 0; }
  __device__ __forceinline__ auto x_from(Position corner) const { return Window(x, corner); }
  __device__ __forceinline__ auto y_from(Position corner) const { return Window(y, corner); }
  __device__ __forceinline__ static Cell start(T) { return {}; }
  __device__ __forceinline__ static void step(Cell& cell, T left, T right, int) { cell.sum += left * right; }
  __device__ __forceinline__ static void drain(Cell& cell) { cell = {0, cell.total + cell.sum}; }
  __device__ __forceinline__ static T result(Cell cell) { return cell.total + cell.sum; }
};

template <class T>
struct RealLines : Reduction<Sum<T>> {
  Product<T> problem;

  __device__ __forceinline__ Terms<Times, T> line(int64_t matrix, int64_t row, int64_t column) const {
    return {problem, matrix, row, column};
  }
  __device__ __forceinline__ void finish(int64_t matrix, int64_t row, int64_t column, const Sum<T>& sum) const {
    problem.out(matrix, row, column) = sum.total.value();
  }
};

// Stores sums, in which padding can only show as NaN.
template <class T>
__device__ __forceinline__ auto store_unless_nan(const Matrices<T>& array, Position corner) {
  return [out = Window(array, corner)](int row, int column, T sum, T) {
    out(row, column) = sum;
    return !is_nan(sum);
  };
}

template <class T>
struct RealRule : PlainRule<T> {
  RealLines<T> exact;

  __device__ __forceinline__ auto out_from(Position corner) const {
    return store_unless_nan(exact.problem.out, corner);
  }
};

// The highest and lowest values of an operand that a thread has loaded. A NaN shows in the highest.
template <class T>
struct Watch {
  T highest = 0;
  T lowest = 0;

  __device__ __forceinline__ void see(T value) {
    highest = pick<MaxPlus>(highest, value);
    lowest = std::fmin(lowest, value);
  }
  __device__ __forceinline__ unsigned infinities() const {
    return (__syncthreads_or(highest == kInfinity<T>) ? 1 : 0) | (__syncthreads_or(lowest == -kInfinity<T>) ? 2 : 0);
  }
};

// No number is safe padding for max_times, so absent entries are NaN and NaN terms are passed over.
template <class S, class T, bool Indices>
struct SelectRule : PlainRule<T> {
  struct Alone {
    T value;
  };
  using Cell = std::conditional_t<Indices, Winner<T>, Alone>;
  using Result = Cell;
  static constexpr bool kWatches = true;
  SelectLines<S, T> exact;

  __device__ static T x_padding() { return kNaN<T>; }
  __device__ static T y_padding() { return kNaN<T>; }
  // Whether a present term could be NaN. The whole block calls this.
  __device__ __forceinline__ static bool spoils(const Watch<T>& left, const Watch<T>& right) {
    if (!__syncthreads_or(!(left.highest + right.highest - left.lowest - right.lowest < kInfinity<T>))) return false;
    const unsigned left_infinities = left.infinities();
    const unsigned right_infinities = right.infinities();
    return __syncthreads_or(is_nan(left.highest + right.highest)) ||
           S::infinities_clash(left_infinities, right_infinities);
  }
  __device__ __forceinline__ static Cell start(Result) { return {static_cast<T>(S::kEmpty)}; }
  __device__ __forceinline__ static void step(Cell& cell, T left, T right, int k) {
    const T term = S::times(left, right);
    if constexpr (Indices) cell.k = S::beats(term, cell.value) ? k : cell.k;
    cell.value = S::pick_ignoring_nan(cell.value, term);
  }
  __device__ __forceinline__ static void drain(Cell&) {}
  __device__ __forceinline__ static Result result(Cell cell) { return cell; }

  // `first_k` is what the steps' k count from.
  __device__ __forceinline__ auto out_from(Position corner, int64_t first_k) const {
    const Product<T>& product = exact.problem;
    return [first_k, out = Window(product.out, corner), value = Window(product.record.value, corner),
            records = static_cast<bool>(product.record.value),
            indices = Window(product.indices, corner)](int row, int column, Result best, T) {
      out(row, column) = best.value;
      if (records) value(row, column) = best.value;
      if constexpr (Indices) indices(row, column) = best.value == static_cast<T>(S::kEmpty) ? -1 : first_k + best.k;
      return true;
    };
  }
};

// The certified log product, with shifts that the schedule finds in its own tiles.
template <class T>
struct LogRule : PlainRule<T> {
  static constexpr bool kShiftsLines = true;
  // A band's derivatives form each weight as exp((a + b) - value). Above this, rounding a + b would move the weights
  // too far from those of the factored sum.
  static constexpr T kLargestRecorded = sizeof(T) == 4 ? 1024 : 4096;
  DirectLog<T, false> exact;
  T floor;

  __device__ static T x_padding() { return -kInfinity<T>; }
  __device__ static T y_padding() { return -kInfinity<T>; }
  __device__ __forceinline__ auto out_from(Position corner) const {
    const Record<T>& record = exact.problem.record;
    return [floor = floor, out = Window(exact.problem.out, corner), value = Window(record.value, corner),
            sum = Window(record.sum, corner), has_value = static_cast<bool>(record.value),
            has_sum = static_cast<bool>(record.sum)](int row, int column, T total, T shift) {
      const T result = add_log(shift, total);
      out(row, column) = result;
      if (has_value) value(row, column) = result;
      if (has_sum) sum(row, column) = -total * fast_exp(shift - result);
      return total >= floor && (!has_sum || std::abs(result) < kLargestRecorded);
    };
  }
};

template <class T>
__device__ __forceinline__ auto factors(const Matrices<const T>& scores, const Matrices<const T>& shifts,
                                        Position corner) {
  return [own = Window(scores, corner), shift = Window(shifts, {corner.matrix, corner.row, 0})](int line, int k) {
    return fast_exp(own(line, k) - shift(line, 0));
  };
}

// The same with shifts that were found beforehand, shaped [batch, lines, 1].
template <class T>
struct ShiftedLogRule : LogRule<T> {
  static constexpr bool kShiftsLines = false;
  Matrices<const T> x_shift, y_shift;

  __device__ static T x_padding() { return 0; }
  __device__ static T y_padding() { return 0; }
  __device__ __forceinline__ auto x_from(Position corner) const { return factors(this->x, x_shift, corner); }
  __device__ __forceinline__ auto y_from(Position corner) const { return factors(this->y, y_shift, corner); }
  __device__ __forceinline__ auto out_from(Position corner) const {
    return [store = LogRule<T>::out_from(corner), rows = Window(x_shift, {corner.matrix, corner.row, 0}),
            columns = Window(y_shift, {corner.matrix, corner.column, 0})](int row, int column, T total, T) {
      return store(row, column, total, rows(row, 0) + columns(column, 0));
    };
  }
};

// The first-order gradient of a: its outputs are (i, k), and its terms run over j.
template <class T>
struct GradientRule : PlainRule<T> {
  struct alignas(2 * sizeof(T)) X {
    T shift, scale;
  };
  struct Cell {
    T score, sum, total;
  };
  static constexpr bool kReadsOwn = true;
  SumOverColumns<T, false> exact;

  __device__ static X x_padding() { return {kInfinity<T>, 0}; }
  __device__ static T y_padding() { return -kInfinity<T>; }
  __device__ __forceinline__ auto own_from(Position corner) const { return Window(exact.problem.a, corner); }
  __device__ __forceinline__ auto x_from(Position corner) const {
    const Record<T>& record = exact.problem.record;
    return [factors = Window(this->x, corner), values = Window(record.value, corner),
            sums = Window(record.sum, corner)](int row, int column) {
      const T factor = factors(row, column), value = values(row, column), sum = sums(row, column);
      const bool passes = sum != 0 && factor != 0;
      return X{passes ? value : kInfinity<T>, passes ? fast_divide(factor, -sum) : 0};
    };
  }
  __device__ __forceinline__ static Cell start(T own) { return {own, 0, 0}; }
  __device__ __forceinline__ static void step(Cell& cell, X weights, T other, int) {
    cell.sum += weights.scale * fast_exp((cell.score + other) - weights.shift);
  }
  __device__ __forceinline__ static void drain(Cell& cell) { cell = {cell.score, 0, cell.total + cell.sum}; }
  __device__ __forceinline__ static T result(Cell cell) { return cell.total + cell.sum; }
  __device__ __forceinline__ auto out_from(Position corner) const {
    return store_unless_nan(exact.problem.to_a, corner);
  }
};

template <class Rule>
__device__ __forceinline__ auto output_store(const Rule& rule, Position corner, int64_t first_k) {
  if constexpr (Rule::kWatches) {
    return rule.out_from(corner, first_k);
  } else {
    return rule.out_from(corner);
  }
}

template <class Rule>
__device__ __forceinline__ void compute_exactly(const Rule& rule, const Bands& bands, Position at) {
  const Interval terms = bands.terms(Interval::of(at.row), Interval::of(at.column), rule.x.columns);
  auto state = rule.exact.start(at.matrix, at.row, at.column);
  accumulate<4>(state, rule.exact.line(at.matrix, at.row, at.column), terms.begin, 1, terms.end);
  rule.exact.finish(at.matrix, at.row, at.column, state);
}

// Four neighbouring lines at one k.
template <class Element>
struct alignas(16) Four {
  Element line[4];
};

// An interval, counted from `origin` and cut to [0, limit].
struct Span {
  int begin, end;

  __device__ __forceinline__ Span(Interval interval, int64_t origin, int limit)
      : begin(static_cast<int>(at_most<int64_t>(at_least(interval.begin - origin, 0), limit))),
        end(static_cast<int>(at_least<int64_t>(at_most<int64_t>(interval.end - origin, limit), begin))) {}
  __device__ __forceinline__ bool has(int position) const {
    return static_cast<unsigned>(position - begin) < static_cast<unsigned>(end - begin);
  }
};

}  // namespace sparring::cuda::band
