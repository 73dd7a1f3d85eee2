// The linear layers' passes over single arrays.
#include "core/base/entry_points.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd_math.h"
#include "cpu/linear/kernels.h"
#include "cpu/linear/readers.h"

namespace sparring::SPARRING_BACKEND {
namespace {

void expand(const Call& call, const AnyWeight& weight, const AnyMatrices& dense) {
  with_reader(weight, [&]<class Reader>(const Reader& reader) {
    using T = typename Reader::T;
    constexpr int kPiece = BitmapTile::kColumns;
    const int64_t covered = covered_columns(reader);
    parallel_rows(call, dense, 4, [&](int64_t, int64_t row, int64_t first, int64_t end) {
      for (int64_t left = first; left < end; left += kPiece) {
        T read[kPiece], ordered[kPiece];
        read_dense(reader, row, left, std::min(left + kPiece, covered), read);
        const bool is_permuted = weight.format == Format::bitmap;
        if (is_permuted) {
          SPARRING_UNROLL
          for (int n = 0; n < kPiece; n += 2) memcpy(ordered + n, read + BitmapTile::place_of(n), 2 * sizeof(T));
        }
        for (int n = 0; n < std::min<int64_t>(kPiece, end - left); n += kLanes<T>) {
          store_any<T>(dense, row, left + n, load((is_permuted ? ordered : read) + n));
        }
      }
    });
  });
}

void pass_through_activation(const Call& call, Activation activation, const AnyMatrices& z, const AnyMatrices& grad,
                             const AnyMatrices& result) {
  with_compute_type(z.dtype, [&]<class T>(T) {
    parallel_rows(call, result, 16, [&](int64_t, int64_t row, int64_t first, int64_t end) {
      for (int64_t column = first; column < end; column += kLanes<T>) {
        store_any<T>(
            result, row, column,
            through_activation<VectorMath<T>>(activation, load_any<T>(z, row, column), load_any<T>(grad, row, column)));
      }
    });
  });
}

void run_packing_job(const Call& call, const packing::Job& any) {
  const auto run = [&]<class Job>(const Job& shared) {
    // A job with one column walks along a whole row of the weight.
    const Shape shape = shared.shape();
    parallel_rows(call, shape, shape.columns == 1 ? 4096 : 128, [&](int64_t, int64_t row, int64_t first, int64_t end) {
      const Job job = shared;
      for (int64_t column = first; column < end; ++column) job(row, column);
    });
  };
  std::visit(run, any);
}

}  // namespace

template <>
const LinearKernels& kernel_table() {
  static constexpr LinearKernels kKernels{linear::multiply, nullptr, expand, pass_through_activation, run_packing_job};
  return kKernels;
}

}  // namespace sparring::SPARRING_BACKEND
