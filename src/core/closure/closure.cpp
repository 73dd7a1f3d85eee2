// The closure, by blocks of nodes: close a diagonal block on chip, and let every walk go through it with two products.
#include "sparring/closure.h"

#include <algorithm>
#include <utility>

#include "core/base/staged_result.h"
#include "core/closure/arguments.h"
#include "core/matmul/problems.h"

namespace sparring {
namespace {

template <class T>
Matrices<T> diagonal_of(Matrices<T> square) {
  square.column_stride += square.row_stride;
  square.rows = 1;
  return square;
}

// From this many entries, work goes in parts so as to keep the scratch memory small.
constexpr int64_t kLargeCount = 1 << 21;

template <class T>
class Closing {
 public:
  Closing(const Call& call, Semiring semiring, const AnyMatrices& a, bool is_widened)
      : call_(call), kernels_(closure_kernels<T>(call)), semiring_(semiring), a_(a), is_widened_(is_widened) {
    if (call.device.kind != Device::Kind::cpu) return;
    cycles_ = call.scratch<int64_t>({a.batch, 1, 1});
    call.fill(cycles_, -1);
  }

  [[nodiscard]] bool fits_on_chip() const { return a_.rows <= kernels_.diagonal_side(semiring_); }

  // Closes the block of nodes from `first` on.
  void close_diagonal(const AnyMatrices& source, const AnyMatrices& target, int64_t first) const {
    kernels_.close_diagonal(call_, semiring_, {source, target, cycles_, is_widened_});
    for (int64_t matrix = 0; cycles_ && matrix < a_.batch; ++matrix) {
      const int64_t node = std::exchange(cycles_(matrix, 0, 0), -1);
      if (node >= 0 && !has_nan(matrix)) reject_cycle(matrix, first + node);
    }
  }

  // After each block, `walks` sums the walks of one edge or more whose inner nodes lie in the blocks so far.
  void by_blocks(const Matrices<T>& walks) const {
    const auto [batch, nodes, _] = walks.shape();
    const int64_t side = round_up(ceil_div(nodes, ceil_div(nodes, kernels_.diagonal_side(semiring_))), 16);
    const auto loops = call_.scratch<T>({batch, side, side});
    const auto onward = call_.scratch<T>({batch, side, nodes});
    const auto inward = call_.scratch<T>({batch, nodes, side});
    copy_edges(walks);
    for (int64_t first = 0; first < nodes; first += side) {
      const int64_t count = std::min(side, nodes - first);
      const Matrices<T> own_loops = rectangle<T>(loops, 0, 0, count, count);
      const Matrices<T> own_onward = rectangle<T>(onward, 0, 0, count, nodes);
      const Matrices<T> own_inward = rectangle<T>(inward, 0, 0, nodes, count);
      close_diagonal(rectangle(walks, first, first, count, count), own_loops, first);
      kernels_.copy_meanwhile(call_, rectangle(walks, 0, first, nodes, count), own_inward);
      multiply({own_loops, rectangle(walks, first, 0, count, nodes), own_onward, {}, {}});
      add_product(own_inward, own_onward, walks);
    }
    kernels_.add(call_, semiring_, {}, diagonal_of(walks));
  }

  void find_predecessors(const Matrices<const T>& lengths, const Matrices<int64_t>& before) const {
    Paths<T> paths{a_, lengths, before, semiring_ == Semiring::min_plus ? T{1} : T{-1}};
    if (!kernels_.last_edges(call_, paths)) {
      // A node's own loop is never its last edge. The search for a winner reads the edges by columns.
      const Held<AnyMatrices> by_columns = call_.scratch(kDTypeOf<T>, a_.shape(), 16 / sizeof(T));
      const Matrices<T> edges = by_columns.as<T>().transposed();
      call_.backend.copy(call_, a_, edges);
      call_.fill(diagonal_of(edges), empty_value(semiring_));
      const auto best = call_.scratch<T>(a_.shape());
      multiply({lengths, edges, best, {}, before});
    }
    const auto heads = call_.scratch<int>({a_.batch, a_.rows, a_.rows + 1});
    paths.heads = heads;
    kernels_.root_paths(call_, paths);
  }

 private:
  void copy_edges(const Matrices<T>& target) const {
    const T forbidden = semiring_ == Semiring::max_min ? kNaN<T> : -static_cast<T>(empty_value(semiring_));
    kernels_.run_pass(call_, target, CopyEdges<T>{a_, target, forbidden});
  }

  void multiply(const Product<T>& product) const {
    const auto& products = matmul_kernels<T>(call_);
    semiring_ == Semiring::log ? products.log(call_, product) : products.select(call_, semiring_, product);
  }

  void add_product(const Matrices<const T>& left, const Matrices<const T>& right, const Matrices<T>& target) const {
    if (semiring_ != Semiring::log)
      return matmul_kernels<T>(call_).select_into(call_, semiring_, {left, right, target, {}, {}});
    const int64_t height = call_.device.kind == Device::Kind::cpu || target.count() < kLargeCount
                               ? target.rows
                               : round_up(ceil_div(target.rows, 6), 16);
    for (int64_t top = 0; top < target.rows; top += height) {
      const Matrices<T> band = rectangle(target, top, 0, std::min(height, target.rows - top), target.columns);
      const auto product = call_.scratch<T>(band.shape());
      multiply({rectangle(left, top, 0, band.rows, left.columns), right, product, {}, {}, call_.tally(band.count())});
      kernels_.add(call_, semiring_, product, band);
    }
  }

  [[nodiscard]] bool has_nan(int64_t matrix) const {
    for (int64_t index = 0; index < a_.rows * a_.rows; ++index) {
      if (is_nan(a_.load<T>(matrix, index / a_.rows, index % a_.rows))) return true;
    }
    return false;
  }

  [[noreturn]] void reject_cycle(int64_t matrix, int64_t node) const {
    const char* expected = semiring_ == Semiring::log        ? "cycles whose sum converges"
                           : semiring_ == Semiring::min_plus ? "no cycle of negative length"
                                                             : "no cycle of positive length";
    reject("a", expected,
           (semiring_ == Semiring::log ? "a sum of probability 1 or more through node " : "one through node ") +
               std::to_string(node) + (a_.batch > 1 ? " of graph " + std::to_string(matrix) : ""));
  }

  const Call& call_;
  const TypedClosureKernels<T>& kernels_;
  Semiring semiring_;
  AnyMatrices a_;
  bool is_widened_;
  Held<Matrices<int64_t>> cycles_;
};

template <class T>
void close_graphs(const Call& call, Semiring semiring, const AnyMatrices& a, const AnyMatrices& out,
                  const Matrices<int64_t>& before, bool is_widened = false) {
  const Closing<T> closing(call, semiring, a, is_widened);
  const bool can_refuse = call.device.kind == Device::Kind::cpu;
  if (closing.fits_on_chip() && !before && !can_refuse) return closing.close_diagonal(a, out, 0);
  const StagedResult result(call, out, kDTypeOf<T>, !can_refuse);
  const Matrices<T> walks = result.written().as<T>();
  closing.fits_on_chip() ? closing.close_diagonal(a, walks, 0) : closing.by_blocks(walks);
  if (before) closing.find_predecessors(walks, before);
  result.finish();
}

// A long walk takes each edge's error many times, and a GPU's float32 exponentials and tensor cores are biased.
void close_in_float64(const Call& call, const AnyMatrices& a, const AnyMatrices& out) {
  if (const Closing<double> whole(call, Semiring::log, a, true); whole.fits_on_chip())
    return whole.close_diagonal(a, out, 0);
  const int64_t step = a.count() < kLargeCount ? a.batch : ceil_div(a.batch, 4);
  for (int64_t first = 0; first < a.batch; first += step) {
    const auto part_of = [&](AnyMatrices graphs) {
      graphs.data = graphs.block(first, 0, 0, 0, 0).data, graphs.batch = std::min(step, a.batch - first);
      return graphs;
    };
    const auto wide = call.scratch(DType::float64, part_of(a).shape());
    closure_kernels<double>(call).run_pass(call, wide, Convert{part_of(a), wide});
    close_graphs<double>(call, Semiring::log, wide, wide, {}, true);
    closure_kernels<double>(call).run_pass(call, wide, Convert{wide, part_of(out)});
  }
}

}  // namespace

void closure(const Context& context, Semiring semiring, const View& a, const View& out,
             const std::optional<View>& predecessors) {
  const CheckedEdges graph(semiring, a, predecessors.has_value());
  const AnyMatrices result = graph.output("out", out, a.dtype);
  const auto before = graph.output("predecessors", predecessors, DType::int64).as<int64_t>();
  const Call call(context, a.device, "closure", graph.spare_bytes());
  call.describe_problem("", a.dtype, {result.batch, result.rows});
  if (result.count() == 0) return;
  if (semiring == Semiring::log && a.device.kind == Device::Kind::cuda && a.dtype != DType::float64)
    return close_in_float64(call, graph.edges, result);
  with_compute_type(a.dtype, [&]<class T>(T) { close_graphs<T>(call, semiring, graph.edges, result, before); });
}

}  // namespace sparring
