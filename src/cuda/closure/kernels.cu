// The closure's table of kernels, and its passes over whole arrays.
#include "cuda/closure/kernels.cuh"

#include "core/base/entry_points.h"
#include "cuda/reduce/teams.cuh"

namespace sparring::cuda {
namespace closure {
namespace {

template <class S, class T>
struct Add {
  using Policy = ClosurePolicy<S, ScalarMath<T>>;
  Matrices<const T> source;
  Matrices<T> target;

  __device__ void operator()(int64_t matrix, int64_t row, int64_t column) const {
    T& total = target(matrix, row, column);
    total = Policy::add(total, source ? source(matrix, row, column) : Policy::kOne);
  }
};

template <class T>
void add(const Call& call, Semiring semiring, const Matrices<const T>& source, const Matrices<T>& target) {
  with_closure(semiring, [&]<class S>(S) { for_each(call, target, Add<S, T>{source, target}); });
}

template <class T>
struct CopyMeanwhile {
  static constexpr bool kOverlaps = true;
  Matrices<const T> source;
  Matrices<T> target;

  __device__ void operator()(const Team& /*team*/, int64_t matrix, int64_t row, int64_t column) const {
    target(matrix, row, column) = source(matrix, row, column);
  }
};

template <class T>
void copy_meanwhile(const Call& call, const Matrices<const T>& source, const Matrices<T>& target) {
  Functors::run(call, {source.shape()}, CopyMeanwhile<T>{source, target});
}

struct WarpTeam {
  static constexpr int kLanes = kWarp;

  __device__ static int lane() { return cuda::lane(); }
  __device__ static int sum(int own) {
    __syncwarp();
    return __reduce_add_sync(kWholeWarp, own);
  }
  __device__ static int before_own(bool own) { return __popc(__ballot_sync(kWholeWarp, own) & ((1U << lane()) - 1)); }
  template <class T>
  __device__ static int least(T value, int index) {
    __syncwarp();
    const T lowest = -lanes_max(-value, kWarp);
    return __reduce_min_sync(kWholeWarp, value == lowest ? index : INT32_MAX);
  }
};

// A warp has a tail.
template <class T>
__global__ void __launch_bounds__(kThreads) list_heads_kernel(const __grid_constant__ Paths<T> paths) {
  const int64_t index = global_thread() / kWarp;
  if (index < paths.a.batch * paths.a.rows)
    list_heads<WarpTeam>(paths, index / paths.a.rows, static_cast<int>(index % paths.a.rows));
}

// A warp takes every `slack.batch`-th source, with its own matrix of each scratch array.
template <class T>
__global__ void __launch_bounds__(kThreads)
    root_paths_kernel(const __grid_constant__ Paths<T> paths, const Matrices<int> nodes, const Matrices<T> slack) {
  const int64_t worker = global_thread() / kWarp;
  if (worker >= slack.batch) return;
  for (int64_t index = worker; index < paths.a.batch * paths.a.rows; index += slack.batch) {
    Rooting<T, WarpTeam>(paths, index / paths.a.rows, static_cast<int>(index % paths.a.rows), &nodes(worker, 0, 0),
                         &slack(worker, 0, 0))
        .run();
    __syncwarp();
  }
}

template <class T>
void root_paths(const Call& call, const Paths<T>& paths) {
  const int64_t workers = std::min<int64_t>(ceil_div(paths.a.batch * paths.a.rows, 2), 32 * gpu(call).multiprocessors);
  const auto nodes = call.scratch<int>({workers, 3, paths.a.rows});
  const auto slack = call.scratch<T>({workers, 1, paths.a.rows});
  launch<list_heads_kernel<T>>(call, {ceil_div(paths.a.batch * paths.a.rows * kWarp, kThreads)}, paths);
  launch<root_paths_kernel<T>>(call, {ceil_div(workers * kWarp, kThreads)}, paths, Matrices<int>(nodes),
                               Matrices<T>(slack));
}

template <class T>
void run_pass(const Call& call, const Layout& elements, const ClosurePass<T>& pass) {
  std::visit([&](const auto& functor) { for_each(call, elements, functor); }, pass);
}

// "log" takes an exponential for each term on chip, where its products have tensor cores.
template <class T>
int64_t diagonal_side(Semiring semiring) {
  return semiring == Semiring::log ? 64 : kStarSide<T>;
}

// The host cannot count the edges without waiting for the GPU.
template <class T>
bool last_edges(const Call& /*call*/, const Paths<T>& /*paths*/) {
  return false;
}

template <class T>
constexpr TypedClosureKernels<T> kTyped{diagonal_side<T>, close_diagonal<T>, copy_meanwhile<T>, add<T>,
                                        last_edges<T>,    root_paths<T>,     run_pass<T>};

}  // namespace
}  // namespace closure

template <>
const ClosureKernels& kernel_table() {
  static constexpr ClosureKernels kKernels{closure::kTyped<float>, closure::kTyped<double>};
  return kKernels;
}

}  // namespace sparring::cuda
