#include "core/base/checks.h"

#include <algorithm>
#include <stdexcept>

namespace sparring {

std::string describe(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return "float32";
    case DType::float64:
      return "float64";
    case DType::float16:
      return "float16";
    case DType::bfloat16:
      return "bfloat16";
    case DType::int64:
      return "int64";
    case DType::int32:
      return "int32";
    case DType::int8:
      return "int8";
    case DType::uint8:
      return "uint8";
    case DType::boolean:
      return "bool";
    case DType::float8_e4m3fn:
      return "float8_e4m3fn";
  }
  return "an unknown dtype";
}

std::string describe(Device device) {
  return device.kind == Device::Kind::cpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

std::string describe(Shape shape) {
  return "[" + std::to_string(shape.batch) + ", " + std::to_string(shape.rows) + ", " + std::to_string(shape.columns) +
         "]";
}

AnyMatrices matrices_of(const char* argument, const View& view) {
  if (view.rank != 2 && view.rank != 3) reject(argument, "2 or 3 axes", std::to_string(view.rank));
  const int row_axis = view.rank - 2;
  const Shape shape{row_axis == 1 ? view.sizes[0] : 1, view.sizes[row_axis], view.sizes[row_axis + 1]};
  if (shape.batch < 0 || shape.rows < 0 || shape.columns < 0) reject(argument, "sizes of 0 or more", describe(shape));
  if (view.data == nullptr && shape.count() > 0) reject(argument, "memory for " + describe(shape), "a null pointer");
  if (reinterpret_cast<uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    reject(argument, "a pointer aligned for " + describe(view.dtype), "one that is not");
  }
  const Layout layout{shape, shape.batch == 1 ? 0 : view.strides[0], view.strides[row_axis],
                      view.strides[row_axis + 1]};
  return {layout, view.data, view.dtype};
}

void check_writable(const char* argument, const Layout& layout) {
  if (layout.count() == 0) return;
  if ((layout.batch > 1 && layout.batch_stride == 0) || (layout.rows > 1 && layout.row_stride == 0) ||
      (layout.columns > 1 && layout.column_stride == 0)) {
    reject(argument, "an output whose elements do not overlap", "a stride of 0");
  }
}

void check_row_major(const char* argument, const View& view) {
  int64_t stride = 1;
  bool has_gaps = false;
  for (int axis = view.rank - 1; axis >= 0; stride *= view.sizes[axis--]) {
    has_gaps = has_gaps || (view.sizes[axis] > 1 && view.strides[axis] != stride);
  }
  if (has_gaps && stride > 0) reject(argument, "a row-major array without gaps", "other strides");
}

Diagonals diagonals_of(const char* argument, const std::optional<Band>& band, const Layout& stored) {
  if (!band) return {};
  constexpr int64_t kFurthest = int64_t{1} << 40;
  const std::string sides = "lower " + std::to_string(band->lower) + " and upper " + std::to_string(band->upper);
  if (std::min(band->lower, band->upper) < -kFurthest || std::max(band->lower, band->upper) > kFurthest ||
      band->lower + band->upper < 0) {
    reject(argument, "a band whose lower and upper are within 2^40 and add up to 0 or more", sides);
  }
  const Diagonals diagonals{band->lower, band->upper};
  if (stored.columns != diagonals.width()) {
    reject(argument, "a width of " + std::to_string(diagonals.width()) + " for " + sides,
           std::to_string(stored.columns));
  }
  return diagonals;
}

void reject(const char* argument, const std::string& expected, const std::string& got) {
  throw std::invalid_argument(std::string(argument) + ": expected " + expected + ", got " + got);
}

void check_apart(const char* argument, const AnyMatrices& result, const AnyMatrices& input, const char* inputs_name) {
  if (result.count() > 0 && input.count() > 0 && result.data == input.data)
    reject(argument, "memory of its own", inputs_name);
}

AnyMatrices Arguments::input(const char* argument, const std::optional<View>& view, Shape shape,
                             std::initializer_list<DType> dtypes) const {
  if (!view) return {};
  const bool is_vector = view->rank == 1 && shape.batch == 1 && shape.rows == 1;
  const AnyMatrices matrices =
      matrices_of(argument, is_vector ? View(view->data, view->dtype, std::array{int64_t{1}, view->sizes[0]},
                                             std::array{int64_t{0}, view->strides[0]})
                                      : *view);
  if (view->device != device) reject(argument, "an array on " + describe(device), "one on " + describe(view->device));
  if (std::find(dtypes.begin(), dtypes.end(), matrices.dtype) == dtypes.end()) {
    std::string names;
    for (const DType dtype : dtypes) names += (names.empty() ? "" : " or ") + describe(dtype);
    reject(argument, names, describe(matrices.dtype));
  }
  if (matrices.shape() != shape)
    reject(argument, "the shape [matrices, rows, columns] = " + describe(shape), describe(matrices.shape()));
  return matrices;
}

AnyMatrices Arguments::output(const char* argument, const std::optional<View>& view, Shape shape,
                              std::initializer_list<DType> dtypes) const {
  const AnyMatrices matrices = input(argument, view, shape, dtypes);
  if (view) check_writable(argument, matrices);
  return matrices;
}

}  // namespace sparring
