// Grouped products on the ordinary cores, for float32 and float64 with any strides.
#include "cuda/base/runs.cuh"
#include "cuda/blocks/kernels.cuh"
#include "cuda/ptx/copies.cuh"

namespace sparring::cuda::blocks {
namespace {

constexpr int kTileThreads = 128;
constexpr int kRows = kPlainTile.members;
constexpr int kColumns = kPlainTile.columns;
constexpr int kWarpRows = kRows / (kTileThreads / kWarp);
constexpr int kTileLaneColumns = kColumns / kWarp;
template <class T>
constexpr int kDepth = 128 / sizeof(T);

// One step of both operands. The pitches spread a column's elements over the banks.
template <class T>
struct alignas(16) Step {
  T left[kDepth<T>][kRows + 4];
  T right[kDepth<T>][kColumns + 1];
  T scales[kDepth<T>];
};

// Adds `depth` terms to the first Columns of this thread's columns.
template <int Columns, bool Scaled, class T>
__device__ __forceinline__ void add_step(T (&sums)[kWarpRows][kTileLaneColumns], const Step<T>& step, int top,
                                         int depth) {
  T parts[kWarpRows][Columns] = {};
#pragma unroll 8
  for (int k = 0; k < depth; ++k) {
    T left[kWarpRows];
    load_run(left, &step.left[k][top]);
#pragma unroll
    for (int column = 0; column < Columns; ++column) {
      const T right = step.right[k][column * kWarp + lane()] * (Scaled ? step.scales[k] : T{1});
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) parts[row][column] += left[row] * right;
    }
  }
#pragma unroll
  for (int n = 0; n < kWarpRows * Columns; ++n) sums[n / Columns][n % Columns] += parts[n / Columns][n % Columns];
}

// Leaves in `sums` this thread's part of a tile of `rows` by `columns`. load(step, first, depth) starts the copies of
// one step. What it leaves out beyond the tile's edges reaches no result.
template <class T, bool Scaled, class Load>
__device__ __forceinline__ void multiply_steps(T (&sums)[kWarpRows][kTileLaneColumns], int rows, int columns, int depth,
                                               const Load& load) {
  __shared__ Step<T> steps[2];
  const int top = threadIdx.x / kWarp * kWarpRows;
  __syncthreads();
  if (depth > 0) load(steps[0], 0, min(depth, kDepth<T>));
  for (int first = 0, buffer = 0; first < depth; first += kDepth<T>, buffer ^= 1) {
    commit_copies();
    await_copies<0>();
    __syncthreads();
    const int next = first + kDepth<T>;
    if (next < depth) load(steps[buffer ^ 1], next, min(depth - next, kDepth<T>));
    if (top >= rows) continue;
    const int count = min(depth - first, kDepth<T>);
    if (columns <= kWarp) {
      add_step<1, Scaled>(sums, steps[buffer], top, count);
    } else if (columns <= 2 * kWarp) {
      add_step<2, Scaled>(sums, steps[buffer], top, count);
    } else {
      add_step<kTileLaneColumns, Scaled>(sums, steps[buffer], top, count);
    }
  }
}

// member_of(row) describes a row of the tile.
template <class T, class MemberOf>
__device__ __forceinline__ void finish_tile(const RowEpilogue& epilogue, T (&sums)[kWarpRows][kTileLaneColumns],
                                            int rows, int left, const MemberOf& member_of) {
  const int top = threadIdx.x / kWarp * kWarpRows;
#pragma unroll 1
  for (int row = top; row < min(top + kWarpRows, rows); ++row) {
    const Member<T> member = member_of(row);
#pragma unroll
    for (int n = 0; n < kTileLaneColumns; ++n) {
      const int column = left + n * kWarp + threadIdx.x % kWarp;
      if (column < epilogue.out.columns) epilogue.apply(member, column, sums[0][n]);
      // Registers cannot be indexed, so the rows move up.
#pragma unroll
      for (int later = 1; later < kWarpRows; ++later) sums[later - 1][n] = sums[later][n];
    }
  }
}

// A thread widens one output's weights.
template <class T>
__device__ __forceinline__ void widen_step(Step<T>& step, const Codes& codes, int expert, int output, int first,
                                           int depth) {
#pragma unroll 8
  for (int k = 0; k < depth; ++k) {
    const int line = codes.is_transposed ? first + k : output, position = codes.is_transposed ? output : first + k;
    step.right[k][threadIdx.x] = T{codes.value_at(expert, line, position)} * codes.scale_at(expert, line, position);
  }
}

template <class T, bool IsQuantized>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 4 ? 4 : 2)
    product_kernel(const __grid_constant__ BlockProduct problem, const Member<T>* members, const TileList tiles,
                   bool along_rows) {
  constexpr int kLineStep = kTileThreads / kDepth<T>;
  await_earlier_kernels();
  const int own_k = threadIdx.x % kDepth<T>;
  const int own_line = threadIdx.x / kDepth<T>;
  const auto x = problem.x.as<const T>();
  const auto across = static_cast<unsigned>(problem.choices.in.blocks);
  const TileList::Counts counts = tiles.counts();
  for (unsigned item = blockIdx.x; item < counts.all; item += gridDim.x) {
    const GroupTile tile = tiles.at(counts, item);
    const auto weight = problem.weight.at(tile.group / across, tile.group % across).template as<const T>();
    const int columns = min(kColumns, static_cast<int>(weight.rows) - tile.left);
    int sources[kRows / kLineStep];
#pragma unroll
    for (int n = 0; n < kRows / kLineStep; ++n)
      sources[n] = members[tile.begin + min(own_line + n * kLineStep, tile.count - 1)].source;
    T sums[kWarpRows][kTileLaneColumns] = {};
    multiply_steps<T, false>(
        sums, tile.count, columns, static_cast<int>(weight.columns), [&](Step<T>& step, int first, int depth) {
          if (IsQuantized && threadIdx.x < columns)
            widen_step(step, problem.codes, tile.group, tile.left + threadIdx.x, first, depth);
          if (!IsQuantized && !along_rows && threadIdx.x < columns) {
            const T* next = &weight(0, tile.left + threadIdx.x, first);
#pragma unroll 8
            for (int k = 0; k < depth; ++k, next += weight.column_stride) copy_async(&step.right[k][threadIdx.x], next);
          }
          if (own_k >= depth) return;
          if (!IsQuantized && along_rows) {
            const T* next = &weight(0, tile.left + own_line, first + own_k);
#pragma unroll 8
            for (int line = own_line; line < columns; line += kLineStep, next += kLineStep * weight.row_stride) {
              copy_async(&step.right[own_k][line], next);
            }
          }
#pragma unroll
          for (int n = 0; n < kRows / kLineStep; ++n) {
            const int line = own_line + n * kLineStep;
            if (line < tile.count) copy_async(&step.left[own_k][line], &x(0, sources[n], first + own_k));
          }
        });
    finish_tile<T>(RowEpilogue::of(problem, tile.group), sums, tile.count, tile.left,
                   [&](int row) { return members[tile.begin + row]; });
  }
}

template <class T>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 4 ? 4 : 2)
    outer_kernel(const __grid_constant__ BlockOuter problem, const Member<T>* members, const OuterTiles tiles,
                 const AnyMatrices parts) {
  await_earlier_kernels();
  const int lane = threadIdx.x % kWarp;
  const auto x = problem.x.as<const T>();
  const auto grad = problem.grad.as<const T>();
  for (int64_t item = blockIdx.x; item < tiles.count(); item += gridDim.x) {
    const OuterTile tile = tiles[item];
    if (tile.segment.group < 0) continue;
    const int rows = min(kRows, static_cast<int>(grad.columns) - tile.top);
    T sums[kWarpRows][kTileLaneColumns] = {};
    multiply_steps<T, true>(sums, rows, static_cast<int>(x.columns) - tile.left, tile.segment.end - tile.segment.begin,
                            [&](Step<T>& step, int first, int depth) {
                              const Member<T> own = members[tile.segment.begin + first + min(lane, depth - 1)];
                              if (threadIdx.x < depth) step.scales[threadIdx.x] = own.in_scale;
#pragma unroll 2
                              for (int k = threadIdx.x / kWarp; k < depth; k += kTileThreads / kWarp) {
                                const int source = __shfl_sync(kWholeWarp, own.source, k);
                                const int target = __shfl_sync(kWholeWarp, own.target, k);
                                if (lane < rows) copy_async(&step.left[k][lane], &grad(0, target, tile.top + lane));
#pragma unroll
                                for (int column = lane; column < kColumns; column += kWarp) {
                                  if (tile.left + column < x.columns)
                                    copy_async(&step.right[k][column], &x(0, source, tile.left + column));
                                }
                              }
                            });
    finish_tile<T>(RowEpilogue::of(problem, parts, tile.segment), sums, rows, tile.left,
                   [&](int row) { return Member<T>{0, tile.top + row, 1, 1}; });
  }
}

// Several blocks for each place, so that the hardware evens out their loads.
Grid grid_for(const Call& call, int64_t tiles) {
  return early(call, {std::min<int64_t>(tiles, 64 * gpu(call).multiprocessors), kTileThreads});
}

}  // namespace

void multiply_plain(const Call& call, const BlockProduct& problem) {
  with_compute_type(problem.x.dtype, [&]<class T>(T) {
    const ProductRouting<T> routing = route_product<T>(call, problem, kPlainTile);
    const auto run = [&]<bool IsQuantized>() {
      launch<product_kernel<T, IsQuantized>>(call, grid_for(call, routing.most_tiles), problem, routing.members,
                                             routing.tiles, problem.weight.first.runs_along_rows());
    };
    problem.codes ? run.template operator()<true>() : run.template operator()<false>();
  });
}

void outer_plain(const Call& call, const BlockOuter& problem) {
  with_compute_type(problem.x.dtype, [&]<class T>(T) {
    const OuterRouting<T> routing = route_outer<T>(call, problem, kPlainTile, 4 * gpu(call).multiprocessors);
    const OuterTiles tiles(problem, routing.segments, kPlainTile);
    const auto parts = call.scratch<T>({routing.segments.parts(), problem.grad.columns, problem.x.columns});
    launch<outer_kernel<T>>(call, grid_for(call, tiles.count()), problem, routing.members, tiles, AnyMatrices(parts));
    add_parts(call, problem, routing.segments, parts);
  });
}

}  // namespace sparring::cuda::blocks
