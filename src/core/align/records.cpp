#include "core/align/records.h"

namespace sparring::align {

Records records_for(const Method& method) {
  const Lattice& lattice = method.lattice;
  const int chunk_bytes =
      Records::bytes_of_chunk(lattice.recurrence, method.kind, static_cast<int>(size_of(method.precision)));
  return {nullptr, Records::kHeaderBytes + int64_t{lattice.strips()} * lattice.chunks() * chunk_bytes, lattice.chunks(),
          chunk_bytes, method.precision};
}

Held<Records> scratch_records(const Call& call, const Method& method) {
  Records records = records_for(method);
  const auto memory = call.allocate(bytes_of({1, 1, method.lattice.shape.batch}, records.item_bytes));
  records.data = static_cast<char*>(memory.get());
  return {records, memory};
}

Records saved_records(const Arguments& arguments, const std::optional<View>& saved, const Method& method,
                      int64_t further_bytes) {
  if (!saved) return {};
  Records records = records_for(method);
  const int64_t scalar_bytes = size_of(method.precision), items = method.lattice.shape.batch;
  const AnyMatrices rows = arguments.output(
      "saved", saved, {1, items, (records.item_bytes + further_bytes) / scalar_bytes}, {method.precision});
  records.data = static_cast<char*>(rows.data);
  records.item_bytes = (items > 1 ? rows.row_stride : rows.columns) * scalar_bytes;
  if (items > 0 &&
      (rows.column_stride != 1 || records.item_bytes % 16 != 0 || reinterpret_cast<uintptr_t>(rows.data) % 16 != 0))
    reject("saved", "rows without gaps that start at multiples of 16 bytes", "others");
  return records;
}

void walk_exactly(const Call& call, Walk walk) {
  if (walk.precision == DType::float64) return kernels(call).walk(call, walk);
  const auto doubts = call.scratch<uint8_t>({1, 1, walk.lattice.shape.batch});
  walk.doubts = doubts.data;
  kernels(call).walk(call, walk);
}

void check_scores(const char* argument, const View& scores, int rank) {
  if (scores.rank != rank) reject(argument, std::to_string(rank) + " axes", std::to_string(scores.rank));
  if (!is_float(scores.dtype)) reject(argument, "a float type", describe(scores.dtype));
  for (int axis = 1; axis < rank; ++axis) {
    if (scores.sizes[axis] < 0 || scores.sizes[axis] >= kLongestSide)
      reject(argument, "sizes from 0 to below 2^29", std::to_string(scores.sizes[axis]));
  }
}

}  // namespace sparring::align
