// Chooses the kernels of a linear layer.
#include "core/base/entry_points.h"
#include "cuda/base/for_each.cuh"
#include "cuda/base/runs.cuh"
#include "cuda/linear/kernels.h"

namespace sparring::cuda::linear {
namespace {

// Tiles count tokens, rows and a row's bytes in 32 bits.
constexpr int64_t kLongestSide = (int64_t{1} << 30) - 1024;

// Adds the matrices of `parts` in order, and finishes the sums. `parts` may be the result itself.
template <class Sum>
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const Matrices<const Sum> parts, const __grid_constant__ Epilogue epilogue, const Numbering outputs) {
  await_earlier_kernels();
  if (global_thread() >= outputs.count()) return;
  const Position at = outputs[global_thread()];
  const Sum* next = &parts(0, at.row, at.column);
  Sum sum = 0;
#pragma unroll 4
  for (int part = 0; part < parts.batch; ++part, next += parts.batch_stride) sum += *next;
  epilogue.apply(at.row, at.column, sum);
}

template <class Sum>
void finish_sums(const Call& call, const AnyMatrices& parts, const Epilogue& epilogue) {
  const Grid grid = early(call, {ceil_div(epilogue.out.count(), kThreads)});
  launch<finish_kernel<Sum>>(call, grid, parts.as<const Sum>(), epilogue, Numbering(epilogue.out.shape()));
}

// The same for sums that are only rounded, four at a time.
template <class Element>
struct AddQuads {
  Matrices<const float> parts;
  Matrices<Element> out;

  __device__ void operator()(int64_t /*matrix*/, int64_t row, int64_t quad) const {
    const float* next = &parts(0, row, 4 * quad);
    float sums[4] = {};
#pragma unroll 2
    for (int part = 0; part < parts.batch; ++part, next += parts.batch_stride) {
      const Quad<float> run = load_run<4>(next);
#pragma unroll
      for (int n = 0; n < 4; ++n) sums[n] += run.item[n];
    }
    store_run<4>(&out(0, row, 4 * quad), sums);
  }
};

Loading loading_of(const AnyWeight& weight) {
  if (weight.format != Format::masked) return weight.format == Format::sparse24 ? Loading::sparse24 : Loading::bitmap;
  if (!weight.pattern) return Loading::dense;
  const bool selects = weight.pattern.dtype == DType::boolean;
  if (suits_tiles(weight.values) && suits_tiles(weight.pattern)) {
    return selects ? Loading::selected : Loading::multiplied;
  }
  return selects ? Loading::ragged_selected : Loading::ragged_multiplied;
}

template <Loading Kind>
void launch_kind(const Call& call, const Linear& problem, const TilePlan& plan) {
  if constexpr (SPARRING_HOPPER) {
    if (gpu(call).runs_hopper_kernels) return launch_hopper<Kind>(call, problem, plan);
  }
  launch_portable<Kind>(call, problem, plan);
}

template <Loading Kind = Loading::sparse24>
void launch_tiles(const Call& call, const Linear& problem, const TilePlan& plan) {
  if constexpr (Kind != Loading::dense) {
    if (loading_of(problem.weight) != Kind)
      return launch_tiles<Loading{static_cast<int>(Kind) + 1}>(call, problem, plan);
  }
  launch_kind<Kind>(call, problem, plan);
}

void multiply_on_tensor_cores(const Call& call, const Linear& problem) {
  const auto& [x, weight, epilogue] = problem;
  const Problem shape{loading_of(weight), x.rows, weight.rows, x.columns * size_of(x.dtype)};
  const Machine machine{gpu(call).multiprocessors, gpu(call).runs_hopper_kernels};
  const bool is_strided = weight.values.column_stride != 1 || (weight.pattern && weight.pattern.column_stride != 1);
  if (is_strided || (shape.loading != Loading::dense && expands_first(shape, machine))) {
    const Held<AnyMatrices> dense = expanded(call, weight);
    return multiply_on_tensor_cores(call, {x, AnyWeight::masked(dense), epilogue});
  }
  const TilePlan plan = plan_tiles(shape, machine);
  if (plan.steps.count == 1) return launch_tiles(call, problem, plan);
  const bool exact = x.dtype == DType::int8;
  const auto parts = call.scratch(exact ? DType::int32 : DType::float32, {plan.steps.count, x.rows, weight.rows}, 4);
  launch_tiles(call, {x, weight, {parts}}, plan);
  exact ? finish_sums<int32_t>(call, parts, epilogue) : finish_sums<float>(call, parts, epilogue);
}

// float32 and float64, with many tokens.
void multiply_by_blas(const Call& call, const Linear& problem) {
  const Epilogue& epilogue = problem.epilogue;
  gemm(call, problem.x, expanded(call, problem.weight).transposed(), epilogue.out);
  if (!epilogue.bias && !epilogue.pre_activation && epilogue.activation == Activation::none) return;
  with_compute_type(epilogue.out.dtype, [&]<class T>(T) { finish_sums<T>(call, epilogue.out, epilogue); });
}

// Each tile of the weight's `rows` reads x again, and rows that straddle cache lines take longer than a copy would.
Held<AnyMatrices> for_tiles(const Call& call, const AnyMatrices& x, int64_t rows) {
  constexpr int64_t kLineBytes = 128, kManyTokens = 128, kManyRows = 2048;
  const bool straddles = (x.row_stride * size_of(x.dtype) | reinterpret_cast<intptr_t>(x.data)) % kLineBytes != 0;
  const bool copy_pays = straddles && x.rows >= kManyTokens && rows >= kManyRows && size_of(x.dtype) < 4;
  return suits_tiles(x) && !copy_pays ? Held<AnyMatrices>(x) : padded_copy(call, x);
}

bool multiply_transposed(const Call& call, const AnyMatrices& grad, const AnyWeight& weight, const AnyMatrices& out) {
  if (weight.format != Format::sparse24 || !is_half(grad.dtype)) return false;
  const Problem shape{Loading::sparse24_transposed, grad.rows, weight.columns, grad.columns * size_of(grad.dtype)};
  const Machine machine{gpu(call).multiprocessors, gpu(call).runs_hopper_kernels};
  if (expands_first(shape, machine) || std::max(weight.rows, weight.columns) > kLongestSide) return false;
  const Held<AnyMatrices> aligned = for_tiles(call, grad, weight.columns);
  const AnyWeight turned{weight.format, weight.columns, weight.rows, weight.values, weight.pattern};
  const TilePlan plan = plan_tiles(shape, machine);
  const bool is_direct = plan.steps.count == 1 && has_whole_pieces(out);
  const auto parts =
      is_direct ? Held<AnyMatrices>(out) : call.scratch(DType::float32, {plan.steps.count, out.rows, out.columns}, 4);
  launch_kind<Loading::sparse24_transposed>(call, {aligned, turned, {parts}}, plan);
  if (is_direct) return true;
  if (!has_whole_pieces(out)) return finish_sums<float>(call, parts, {out}), true;
  with_half_type(out.dtype, [&]<class Element>(Element) {
    for_each(call, Layout::row_major({1, out.rows, out.columns / 4}),
             AddQuads<Element>{parts.as<const float>(), out.as<Element>()});
  });
  return true;
}

void multiply(const Call& call, const Linear& problem) {
  const auto& [x, weight, epilogue] = problem;
  if (x.columns == 0) return stream_weight(call, problem);
  const bool is_wide = size_of(x.dtype) >= 4;
  if (is_wide && x.rows > 3 * kStreamedTokens) return multiply_by_blas(call, problem);
  const Held<AnyMatrices> aligned = for_tiles(call, x, weight.rows);
  if (is_wide || std::max({x.rows, x.columns, weight.rows}) > kLongestSide) {
    return stream_weight(call, {aligned, weight, epilogue});
  }
  multiply_on_tensor_cores(call, {aligned, weight, epilogue});
}

template <class T>
struct ThroughActivation {
  Activation activation;
  AnyMatrices z, grad, result;

  __device__ void operator()(int64_t /*matrix*/, int64_t row, int64_t column) const {
    result.store(
        0, row, column,
        through_activation<ScalarMath<T>>(activation, z.load<T>(0, row, column), grad.load<T>(0, row, column)));
  }
};

void pass_through_activation(const Call& call, Activation activation, const AnyMatrices& z, const AnyMatrices& grad,
                             const AnyMatrices& result) {
  with_compute_type(z.dtype,
                    [&]<class T>(T) { for_each(call, result, ThroughActivation<T>{activation, z, grad, result}); });
}

template <class Job>
struct PackingStep {
  Job job;
  __device__ void operator()(int64_t /*matrix*/, int64_t row, int64_t column) const { job(row, column); }
};

void run_packing_job(const Call& call, const packing::Job& any) {
  std::visit([&]<class Job>(const Job& job) { for_each(call, Layout::row_major(job.shape()), PackingStep<Job>{job}); },
             any);
}

}  // namespace
}  // namespace sparring::cuda::linear

template <>
const sparring::LinearKernels& sparring::cuda::kernel_table() {
  static constexpr LinearKernels kKernels{linear::multiply, linear::multiply_transposed, linear::expand,
                                          linear::pass_through_activation, linear::run_packing_job};
  return kKernels;
}
