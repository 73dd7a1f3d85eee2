// Turns the caller's views into matrices, or says what is wrong with them.
#pragma once

#include <optional>
#include <string>

#include "core/base/bands.h"

namespace sparring {

[[noreturn]] void reject(const char* argument, const std::string& expected, const std::string& got);

std::string describe(DType dtype);
std::string describe(Device device);
std::string describe(Shape shape);

// A view of 2 or 3 axes.
AnyMatrices matrices_of(const char* argument, const View& view);
void check_writable(const char* argument, const Layout& layout);
void check_row_major(const char* argument, const View& view);
void check_apart(const char* argument, const AnyMatrices& result, const AnyMatrices& input, const char* inputs_name);
Diagonals diagonals_of(const char* argument, const std::optional<Band>& band, const Layout& stored);

// Holds arrays to one device, and each to a shape and some dtypes. A vector counts as a matrix of one row. An absent
// view gives absent matrices.
struct Arguments {
  Device device;

  [[nodiscard]] AnyMatrices input(const char* argument, const std::optional<View>& view, Shape shape,
                                  std::initializer_list<DType> dtypes) const;
  [[nodiscard]] AnyMatrices output(const char* argument, const std::optional<View>& view, Shape shape,
                                   std::initializer_list<DType> dtypes) const;
};

}  // namespace sparring
