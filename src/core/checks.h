// Turns the caller's views into matrices, or says what is wrong with them.
#pragma once

#include <optional>
#include <string>

#include "core/matrices.h"

namespace sparring {

[[noreturn]] void reject(const char* argument, const std::string& expected, const std::string& got);

// The two operands of a product, and the standard that its other arguments are held to.
class Operands {
 public:
  enum class Use { read, write };
  enum class Type { operand, compute, operand_or_compute, index };

  Operands(const View& a_view, const View& b_view);

  [[nodiscard]] Shape out_shape() const { return {a.batch, a.rows, b.columns}; }

  // An absent view gives absent matrices.
  [[nodiscard]] AnyMatrices check(const char* argument, const std::optional<View>& view, Shape shape, Type type,
                                  Use use) const;

  Device device;
  AnyMatrices a;
  AnyMatrices b;
};

}  // namespace sparring
