#include "core/base/items.h"

namespace sparring {

Items::Items(const char* name, const View& scores, const std::optional<View>& given_lengths)
    : arguments{scores.device} {
  constexpr int64_t kLongest = int64_t{1} << 30;
  if (scores.rank != 3) reject(name, "3 axes", std::to_string(scores.rank));
  first = arguments.input(name, scores, matrices_of(name, scores).shape(), {DType::float32, DType::float64});
  if (std::max(first.rows, first.columns) > kLongest) reject(name, "sizes up to 2^30", describe(first.shape()));
  lengths = {arguments.input("lengths", given_lengths, per_item(), {DType::int64}).as<const int64_t>(),
             static_cast<int>(first.rows)};
  if (!lengths.each || scores.device.kind != Device::Kind::cpu) return;
  for (int64_t item = 0; item < first.batch; ++item) {
    if (lengths.of(item) < 0)
      reject("lengths", "0 to " + std::to_string(lengths.most), std::to_string(lengths.each(0, 0, item)));
  }
}

AnyMatrices Items::saved(const std::optional<View>& view, int64_t size) const {
  const AnyMatrices rows = output("saved", view, {1, first.batch, size});
  if (view) check_row_major("saved", *view);
  return rows;
}

View with_axis(const View& view, int axis, int64_t size) {
  View result = view;
  result.rank = std::min(view.rank + 1, View::kMaxRank);
  for (int moved = result.rank - 1; moved > axis; --moved) {
    result.sizes.at(moved) = view.sizes.at(moved - 1);
    result.strides.at(moved) = view.strides.at(moved - 1);
  }
  result.sizes.at(axis) = size;
  result.strides.at(axis) = 0;
  return result;
}

AnyMatrices flattened(const char* argument, const View& view) {
  check_row_major(argument, view);
  int64_t count = 1;
  for (int axis = 0; axis < view.rank; ++axis) count *= view.sizes.at(axis);
  return {Layout::row_major({1, 1, count}), view.data, view.dtype};
}

}  // namespace sparring
