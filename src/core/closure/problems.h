// The closure's jobs for a back end, with checked arguments. T is float or double, and no size is 0.
#pragma once

#include "core/base/backend.h"
#include "core/closure/passes.h"
#include "core/closure/policies.h"
#include "core/closure/rooting.h"

namespace sparring {

// The whole closure of matrices that fit on chip. One that has a NaN, or never settles, gives all NaN.
struct DiagonalClosure {
  AnyMatrices source;
  AnyMatrices target;
  // On a CPU, one for each matrix: a node of a cycle that never settles. Other elements are left as they are.
  Matrices<int64_t> cycles;
  // Whether float64 only stands in for a narrower type.
  bool is_widened = false;
};

template <class T>
struct TypedClosureKernels {
  // The most nodes that `close_diagonal` takes.
  int64_t (*diagonal_side)(Semiring);
  void (*close_diagonal)(const Call&, Semiring, const DiagonalClosure&);
  // Follows `close_diagonal`, and may run beside it.
  void (*copy_meanwhile)(const Call&, const Matrices<const T>& source, const Matrices<T>& target);
  // Adds `source` to `target` in the semiring; or, if it is absent, the walk of no edges.
  void (*add)(const Call&, Semiring, const Matrices<const T>& source, const Matrices<T>& target);
  // Sets `before` to each node's best last edge from the list of edges. Returns false if a product is faster.
  bool (*last_edges)(const Call&, const Paths<T>&);
  void (*root_paths)(const Call&, const Paths<T>&);
  void (*run_pass)(const Call&, const Layout& elements, const ClosurePass<T>&);
};

struct ClosureKernels : TypedClosureKernels<float>, TypedClosureKernels<double> {};

template <class T>
const TypedClosureKernels<T>& closure_kernels(const Call& call) {
  return call.kernels<ClosureKernels>();
}

// The same rectangle of every matrix.
template <class T>
Matrices<T> rectangle(Matrices<T> array, int64_t top, int64_t left, int64_t rows, int64_t columns) {
  array.data = &array(0, top, left);
  array.rows = rows, array.columns = columns;
  return array;
}

}  // namespace sparring
