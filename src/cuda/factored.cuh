// The GEMM inside the log product and its derivatives: out[i, j] = epilogue(sum over k of x[i, k] * y[j, k]).
#pragma once

#include "core/log_method.h"
#include "cuda/direct_tiles.cuh"

namespace sparring::cuda {

// An operand of the GEMM, shaped [batch, lines, depth]. Exponentials are taken as it is loaded.
template <class T>
struct Factor {
  enum class Kind {
    plain,
    shifted_by_line,   // exp(value - shift), with `shift` shaped [batch, lines, 1]
    shifted_by_depth,  // derivative_factor(value, shift), with `shift` shaped [batch, 1, depth]
  };
  Kind kind;
  Matrices<const T> values;
  Matrices<const T> shift;
};

// A [batch, rows, 1] array seen as constant along its rows.
template <class T>
Matrices<const T> repeated_along_rows(Matrices<const T> column) {
  column.column_stride = 0;
  return column;
}

// An epilogue has `out`, the layout that it writes, and at(matrix, row, column), which returns a cursor on the outputs
// from there downwards. A cursor's fetch(r) does all the loads for the r-th, so that many can be in flight. Its
// store(r, fetched, total) returns whether the output needs mending.

template <class T>
__device__ __forceinline__ Strided<T> downwards(const Matrices<T>& array, Position from) {
  return {array.data + array.offset(from.matrix, from.row, from.column), array.row_stride};
}

// Takes the logarithm of certified sums, and marks the other outputs with NaN.
template <class T>
struct CertifiedLog {
  Matrices<T> out, value, sum;
  Matrices<const T> row_shift, row_span, column_shift, column_span;
  T floor;

  struct Cursor {
    struct Fetched {
      T shift, span;
    };
    Strided<T> out, value, sum;
    Strided<const T> row_shift, row_span;
    T column_shift, column_span, floor;
    bool records;

    __device__ __forceinline__ Fetched fetch(int r) const { return {row_shift(r), row_span(r)}; }
    __device__ __forceinline__ bool store(int r, Fetched row, T total) const {
      const bool failed = !is_certified(total, row.span + column_span, floor);
      const auto result = LogResult<T>::factored(row.shift + column_shift, total);
      out(r) = failed ? kNaN<T> : result.value;
      if (records && value.data != out.data) value(r) = result.value;
      if (records) sum(r) = result.sum;
      return failed;
    }
  };

  __device__ __forceinline__ Cursor at(Position from) const {
    const Position row{from.matrix, from.row, 0};
    return {downwards(out, from),
            downwards(value ? value : out, from),
            downwards(sum, from),
            downwards(row_shift, row),
            downwards(row_span, row),
            column_shift(from.matrix, 0, from.column),
            column_span(from.matrix, 0, from.column),
            floor,
            static_cast<bool>(sum)};
  }
};

// Multiplies by the operand's own exponential. `shift` repeats along one axis.
template <class T>
struct TimesOwnFactor {
  Matrices<T> out;
  Matrices<const T> scores, shift;

  struct Cursor {
    struct Fetched {
      T score, shift;
    };
    Strided<T> out;
    Strided<const T> scores, shift;

    __device__ __forceinline__ Fetched fetch(int r) const { return {scores(r), shift(r)}; }
    __device__ __forceinline__ bool store(int r, Fetched fetched, T total) const {
      out(r) = total * derivative_factor(fetched.score, fetched.shift);
      return false;
    }
  };

  __device__ __forceinline__ Cursor at(Position from) const {
    return {downwards(out, from), downwards(scores, from), downwards(shift, from)};
  }
  [[nodiscard]] TimesOwnFactor transposed() const { return {out.transposed(), scores.transposed(), shift.transposed()}; }
};

template <class T>
struct OverRecordedSum {
  Matrices<T> out;
  Matrices<const T> sum;

  struct Cursor {
    using Fetched = T;
    Strided<T> out;
    Strided<const T> sum;

    __device__ __forceinline__ T fetch(int r) const { return sum(r); }
    __device__ __forceinline__ bool store(int r, T recorded, T total) const {
      out(r) = is_usable_divisor<T>(recorded) ? total / recorded : 0;
      return needs_mending(recorded);
    }
  };

  SPARRING_INLINE static bool needs_mending(T sum) { return sum != 0 && !is_usable_divisor<T>(sum); }
  __device__ __forceinline__ Cursor at(Position from) const { return {downwards(out, from), downwards(sum, from)}; }
};

// Where an epilogue asked for mending. Absent if that is not known.
using HeldHints = Held<Matrices<unsigned char>>;

// Fastest if the epilogue's output runs along its rows.
template <class T, class Epilogue>
HeldHints factored_gemm(const Call& call, const Factor<T>& x, const Factor<T>& y, const Epilogue& epilogue);

// The factor's values in memory, times `multiplier` if that is present.
template <class T>
Held<Matrices<const T>> materialise(const Call& call, const Factor<T>& factor, const Matrices<const T>& multiplier);

}  // namespace sparring::cuda
