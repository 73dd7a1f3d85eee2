// The gradient of the products that pick one term.
#include "cpu/matmul/scalar.h"

#include "core/math/semirings.h"
#include "cpu/base/parallel.h"

namespace sparring::cpu_scalar {
namespace {

// Each task owns whole rows of grad_a or whole columns of grad_b, so the order of additions is fixed.
template <class S, class T>
void scatter_strips(const Call& call, const Scatter<T>& problem, const Bands& bands, int64_t height, int64_t width) {
  const Shape out = problem.indices.shape();
  const int64_t down = ceil_div(out.rows, height);
  const int64_t across = ceil_div(out.columns, width);
  const int workers =
      threads_for(call, 64.0 * static_cast<double>(out.batch * out.rows * std::min(out.columns, bands.out.width())));
  parallel_tasks(call, out.batch * down * across, workers, [&](int64_t task, int) {
    const Scatter<T> local = problem;
    const int64_t matrix = task / across / down;
    const int64_t top = task / across % down * height;
    const Interval strip{task % across * width, (task % across + 1) * width};
    const Interval rows = Interval{top, std::min(top + height, out.rows)} & bands.out.transposed().reach(strip);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Interval columns = strip & bands.out.columns_of(row, out.columns);
      for (int64_t column = columns.begin; column < columns.end; ++column) {
        const auto [first, end] = bands.terms(Interval::of(row), Interval::of(column), local.a.columns);
        local.template pass_on<S>(matrix, row, column, first, end, [](T& element, T amount) { element += amount; });
      }
    }
  });
}

}  // namespace

template <class T>
void pass_to_winners(const Call& call, Semiring semiring, const Scatter<T>& problem, const Bands& bands) {
  constexpr int64_t kStrip = 64;
  const Shape out = problem.indices.shape();
  with_selection(semiring, [&]<class S>(S) {
    if (std::max(out.rows, out.columns) <= kStrip)
      return scatter_strips<S>(call, problem, bands, out.rows, out.columns);
    Scatter<T> to_a = problem;
    Scatter<T> to_b = problem;
    to_a.grad_b = to_b.grad_a = {};
    if (problem.grad_a) scatter_strips<S>(call, to_a, bands, kStrip, out.columns);
    if (problem.grad_b) scatter_strips<S>(call, to_b, bands, out.rows, kStrip);
  });
}

template void pass_to_winners(const Call&, Semiring, const Scatter<float>&, const Bands&);
template void pass_to_winners(const Call&, Semiring, const Scatter<double>&, const Bands&);

}  // namespace sparring::cpu_scalar
