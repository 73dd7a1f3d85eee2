// The closure's table of kernels, Floyd-Warshall within the cache, and the passes over whole arrays.
#include "cpu/closure/kernels.h"

#include "core/base/bands.h"
#include "core/base/entry_points.h"
#include "cpu/base/parallel.h"
#include "cpu/base/simd_math.h"
#include "cpu/base/widen.h"

namespace sparring::SPARRING_BACKEND {
namespace closure {
namespace {

// A block's own closure runs on one thread, and in "log" it takes an exponential for each term.
int64_t diagonal_side(Semiring semiring) { return semiring == Semiring::log ? 96 : 192; }

// Lets the walks from these nodes pass through each of them. `cells` has a spare last row. Returns a node whose loops
// never settle, or -1.
template <class S, class T>
int64_t close_rows(const Matrices<T>& cells, Interval nodes) {
  using Policy = ClosurePolicy<S, VectorMath<T>>;
  const int64_t width = cells.columns;
  T* onward = &cells(0, cells.rows - 1, 0);
  for (int64_t pivot = nodes.begin; pivot < nodes.end; ++pivot) {
    const T loops = Policy::repeated(cells(0, pivot, pivot));
    if (is_nan(loops)) return pivot;
    std::copy_n(&cells(0, pivot, 0), width, onward);
    for (int64_t row = nodes.begin; row < nodes.end; ++row) {
      T* line = &cells(0, row, 0);
      if (line[pivot] == static_cast<T>(S::kEmpty)) continue;
      const Vec<T> inward = splat(S::times(line[pivot], loops));
      for (int64_t column = 0; column < width; column += kLanes<T>) {
        const Vec<T> term = S::times(inward, load(onward + column)), own = load(line + column);
        store(line + column, Policy::kIsLog ? Policy::add(own, term) : better_of<S>(term, own));
      }
    }
  }
  return -1;
}

// The same for all nodes. Choosing the best is so cheap that it pays to take several pivots in one pass over a row.
template <class S, class T>
int64_t close_cells(const Matrices<T>& cells, int64_t nodes) {
  if (ClosurePolicy<S, ScalarMath<T>>::kIsLog) return close_rows<S>(cells, {0, nodes});
  constexpr int kPivots = 6;
  const int64_t width = cells.columns;
  for (int64_t first = 0; first < nodes; first += kPivots) {
    const int64_t end = at_most(first + kPivots, nodes);
    if (const int64_t unsettled = close_rows<S>(cells, {first, end}); unsettled >= 0) return unsettled;
    for (int64_t row = 0; row < nodes; ++row) {
      if (row >= first && row < end) continue;
      T* const line = &cells(0, row, 0);
      Vec<T> inward[kPivots];
      const T* onward[kPivots];
      SPARRING_UNROLL
      for (int n = 0; n < kPivots; ++n) {
        const int64_t pivot = at_most(first + n, end - 1);
        inward[n] = splat(line[pivot]), onward[n] = &cells(0, pivot, 0);
      }
      for (int64_t column = 0; column < width; column += kLanes<T>) {
        Vec<T> best = load(line + column);
        SPARRING_UNROLL
        for (int n = 0; n < kPivots; ++n) best = better_of<S>(S::times(inward[n], load(onward[n] + column)), best);
        store(line + column, best);
      }
    }
  }
  return -1;
}

template <class S, class T>
void close_matrix(const DiagonalClosure& problem, int64_t matrix, const Matrices<T>& cells) {
  using Policy = ClosurePolicy<S, ScalarMath<T>>;
  const int64_t nodes = problem.source.rows;
  const AnyMatrices source = problem.source.block(matrix, 0, 0, nodes, nodes);
  const AnyMatrices target = problem.target.block(matrix, 0, 0, nodes, nodes);
  Ints<T> nans{};
  for (int64_t row = 0; row < nodes; ++row) {
    for (int64_t column = 0; column < nodes; column += kLanes<T>) {
      const Vec<T> edges = load_any<T>(source, row, column);
      nans |= is_nan(Policy::kAddsLengths ? edges + static_cast<T>(S::kEmpty) : edges);  // as `admitted` has it
      store(&cells(0, row, column), first_lanes<T>(lanes_at<T>(column, nodes)) ? edges : splat<T>(S::kEmpty));
    }
  }
  const int64_t unsettled = any(nans) ? -1 : close_cells<S>(cells, nodes);
  if (unsettled >= 0) problem.cycles(matrix, 0, 0) = unsettled;
  const bool has_failed = any(nans) || unsettled >= 0;
  for (int64_t node = 0; node < nodes; ++node) cells(0, node, node) = Policy::add(cells(0, node, node), Policy::kOne);
  for (int64_t row = 0; row < nodes; ++row) {
    for (int64_t column = 0; column < nodes; column += kLanes<T>)
      store_any<T>(target, row, column, has_failed ? splat(kNaN<T>) : load(&cells(0, row, column)));
  }
}

template <class T>
void close_diagonal(const Call& call, Semiring semiring, const DiagonalClosure& problem) {
  const int64_t batch = problem.source.batch, nodes = problem.source.rows, width = round_up(nodes, kLanes<T>);
  const double work = static_cast<double>(batch * nodes * nodes * (width + 32)) * (semiring == Semiring::log ? 16 : 2);
  const int workers = static_cast<int>(std::min<int64_t>(threads_for(call, work), batch));
  const auto buffers = call.scratch<T>({workers, nodes + 1, width});
  call.note("in cache");
  with_closure(semiring, [&]<class S>(S) {
    parallel_tasks(call, batch, workers, [&](int64_t matrix, int worker) {
      close_matrix<S>(problem, matrix, buffers.block(worker, 0, 0, nodes + 1, width));
    });
  });
}

template <class T>
void add(const Call& call, Semiring semiring, const Matrices<const T>& source, const Matrices<T>& target) {
  with_closure(semiring, [&]<class S>(S) {
    using Policy = ClosurePolicy<S, VectorMath<T>>;
    parallel_rows(call, target, 16, [&](int64_t matrix, int64_t row, int64_t first, int64_t end) {
      const Matrices<const T> terms = source.block(matrix, row, 0, 1, end);
      const Matrices<T> totals = target.block(matrix, row, 0, 1, end);
      for (int64_t column = first; column < end; column += kLanes<T>) {
        const Vec<T> term = terms ? load_row(terms, 0, column, 0) : splat(Policy::kOne);
        store_row(totals, 0, column, Policy::add(load_row(totals, 0, column, 0), term));
      }
    });
  });
}

template <class T>
void copy(const Call& call, const Matrices<const T>& source, const Matrices<T>& target) {
  call.backend.copy(call, source, target);
}

template <class T>
void run_pass(const Call& call, const Layout& elements, const ClosurePass<T>& pass) {
  std::visit(
      [&]<class Functor>(const Functor& functor) {
        if constexpr (requires { functor.before; }) {
          // Each element is a whole line of nodes.
          const int64_t nodes = functor.before.rows;
          const int workers = threads_for(call, 32 * static_cast<double>(functor.before.count()));
          parallel_tasks(call, elements.count(), workers,
                         [&](int64_t line, int) { functor(line / nodes, line % nodes, line % nodes); });
        } else {
          parallel_rows(call, elements, 16, [&](int64_t matrix, int64_t row, int64_t first, int64_t end) {
            const Functor own = functor;
            for (int64_t column = first; column < end; ++column) own(matrix, row, column);
          });
        }
      },
      pass);
}

template <class T>
constexpr TypedClosureKernels<T> kTyped{diagonal_side, close_diagonal<T>, copy<T>,    add<T>,
                                        last_edges<T>, root_paths<T>,     run_pass<T>};

}  // namespace
}  // namespace closure

template <>
const ClosureKernels& kernel_table() {
  static constexpr ClosureKernels kKernels{closure::kTyped<float>, closure::kTyped<double>};
  return kKernels;
}

}  // namespace sparring::SPARRING_BACKEND
