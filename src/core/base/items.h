// What structures know of each item of a batch: its length, its scores in any float type, and its totals.
#pragma once

#include "core/base/checks.h"

namespace sparring {

// One element of any float dtype.
SPARRING_INLINE double read(const AnyMatrices& source, int64_t matrix, int64_t row, int64_t column) {
  return source.dtype == DType::float64 ? source.load<double>(matrix, row, column)
                                        : source.load<float>(matrix, row, column);
}
SPARRING_INLINE void write(const AnyMatrices& target, int64_t matrix, int64_t row, int64_t column, double x) {
  target.dtype == DType::float64 ? target.store(matrix, row, column, x)
                                 : target.store(matrix, row, column, static_cast<float>(x));
}

struct Lengths {
  Matrices<const int64_t> each;  // [0, 0, item], or absent
  int most = 0;

  // -1 for one out of range.
  [[nodiscard]] SPARRING_INLINE int of(int64_t item) const {
    const int64_t length = each ? each(0, 0, item) : most;
    return length < 0 || length > most ? -1 : static_cast<int>(length);
  }
};

// The arguments that every structure has. Its first score is [items, length, any], of float32 or float64.
struct Items {
  Items(const char* name, const View& scores, const std::optional<View>& given_lengths);

  [[nodiscard]] AnyMatrices input(const char* argument, const std::optional<View>& view, Shape shape) const {
    return arguments.input(argument, view, shape, {first.dtype});
  }
  [[nodiscard]] AnyMatrices output(const char* argument, const std::optional<View>& view, Shape shape) const {
    return arguments.output(argument, view, shape, {first.dtype});
  }
  [[nodiscard]] Shape per_item() const { return {1, 1, first.batch}; }
  // Rows of `size` elements without gaps, one for each item.
  [[nodiscard]] AnyMatrices saved(const std::optional<View>& view, int64_t size) const;
  [[nodiscard]] Matrices<const int64_t> seeds(const View& view) const {
    return arguments.input("seeds", view, per_item(), {DType::int64}).as<const int64_t>();
  }

  Arguments arguments;
  AnyMatrices first;
  Lengths lengths;
};

// The view with a new axis, along which nothing changes.
View with_axis(const View& view, int axis, int64_t size = 1);

// A row-major array without gaps, as one row.
AnyMatrices flattened(const char* argument, const View& view);

}  // namespace sparring
