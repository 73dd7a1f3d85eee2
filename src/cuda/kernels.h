// The CUDA back end's entry points. See core/backend.h.
#pragma once

#include "core/backend.h"

namespace sparring::cuda {

const LinearKernels& linear_kernels();
const BlockKernels& block_kernels();
const ChainKernels& chain_kernels();

void fill(const Call& call, const AnyMatrices& target, double value);
void fill_corners(const Call& call, const Corners& corners, double value);
void copy(const Call& call, const AnyMatrices& source, const AnyMatrices& target);
void narrow(const Call& call, const Narrowing& narrowing);

void gemm(const Call& call, const AnyMatrices& a, const AnyMatrices& b, const AnyMatrices& out);
// out += a @ b, for a row-major out.
void gemm_add(const Call& call, const AnyMatrices& a, const AnyMatrices& b, const AnyMatrices& out);

template <class T>
void log_product(const Call& call, const Product<T>& product);
template <class T>
void select_product(const Call& call, Semiring semiring, const Product<T>& product);
template <class T>
void draw(const Call& call, const Draws<T>& draws);
template <class T>
void marginals(const Call& call, const Marginals<T>& problem);
template <class T>
void scatter(const Call& call, Semiring semiring, const Scatter<T>& problem, const Bands& bands);

template <class T>
void band_product(const Call& call, Semiring semiring, const Product<T>& product, const Bands& bands);
template <class T>
void band_draw(const Call& call, const Draws<T>& draws, const Bands& bands);
template <class T>
void band_marginals(const Call& call, const Marginals<T>& problem, const Bands& bands);

// Whether rows are contiguous and start on 16-byte boundaries.
template <class T>
SPARRING_INLINE bool has_aligned_rows(const Matrices<T>& matrices) {
  constexpr int64_t kUnit = 16 / sizeof(T);
  return matrices.column_stride == 1 && matrices.row_stride % kUnit == 0 && matrices.batch_stride % kUnit == 0 &&
         reinterpret_cast<uintptr_t>(matrices.data) % 16 == 0;
}

// `source` if it has aligned rows, and otherwise a copy that does.
template <class T>
Held<Matrices<const T>> with_aligned_rows(const Call& call, const Matrices<const T>& source) {
  if (has_aligned_rows(source)) return source;
  const Held<AnyMatrices> aligned = call.copy_of(source, kDTypeOf<T>, 16 / sizeof(T));
  return {aligned.as<const T>(), aligned.memory};
}

}  // namespace sparring::cuda
