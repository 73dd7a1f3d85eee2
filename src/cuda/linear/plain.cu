// Kernels on the ordinary cores, in which a thread reads 8 columns of a weight at a time.
#include "cuda/base/for_each.cuh"
#include "cuda/base/runs.cuh"
#include "cuda/linear/kernels.h"
#include "cuda/reduce/warp.cuh"

namespace sparring::cuda::linear {
namespace {

template <class Element>
using SumOf = std::conditional_t<std::is_same_v<Element, int8_t>, int32_t, ComputeOf<Element>>;

template <Format Kind, class Element>
struct Reader {
  AnyWeight weight;
  bool values_aligned, mask_aligned;

  explicit Reader(const AnyWeight& weight)
      : weight(weight),
        values_aligned(has_aligned_rows(weight.values)),
        mask_aligned(has_aligned_rows(weight.pattern)) {}

  __device__ __forceinline__ Run<Element, 8> operator()(int64_t row, int64_t column) const {
    const auto* values = static_cast<const Element*>(weight.values.data);
    Run<Element, 8> run{};
    if constexpr (Kind == Format::sparse24) {
      const auto kept =
          *reinterpret_cast<const Run<Element, 4>*>(values + row * weight.sparse24().pitch() + column / 2);
      const uint32_t codes = weight.sparse24().codes_at(weight.pattern.data, row, column);
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int slot = n / 4 * 2;
        if (n % 4 < 3 && (codes >> 2 * slot & 3) == n % 4) run.item[n] = kept.item[slot];
        if (n % 4 > 0 && (codes >> (2 * slot + 2) & 3) == n % 4) run.item[n] = kept.item[slot + 1];
      }
    } else if constexpr (Kind == Format::bitmap) {
      const auto place = static_cast<unsigned>(row) % BitmapTile::kRows;
      weight.bitmap()
          .tile_at(weight.pattern.data, row, column)
          .for_each_of_eight(place, static_cast<unsigned>(column) % BitmapTile::kColumns, weight.kept(),
                             [&](int n, int64_t at) { run.item[n] = values[at]; });
    } else {
      run = read_eight<Element>(weight.values, values_aligned, row, column);
      if (weight.pattern) apply_mask(run, row, column);
    }
    return run;
  }

  __device__ __forceinline__ void apply_mask(Run<Element, 8>& run, int64_t row, int64_t column) const {
    if (weight.pattern.dtype == DType::boolean) {
      const auto keep = read_eight<uint8_t>(weight.pattern, mask_aligned, row, column);
#pragma unroll
      for (int n = 0; n < 8; ++n) run.item[n] = keep.item[n] != 0 ? run.item[n] : Element{};
    } else {
      const auto factors = read_eight<Element>(weight.pattern, mask_aligned, row, column);
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        run.item[n] = static_cast<Element>(SumOf<Element>(run.item[n]) * SumOf<Element>(factors.item[n]));
      }
    }
  }
};

template <class Visit>
void with_reader(const AnyWeight& weight, const Visit& visit) {
  with_weight_type(weight.values.dtype, [&]<class Element>(Element element) {
    if (weight.format == Format::sparse24) return visit(Reader<Format::sparse24, Element>(weight), element);
    if constexpr (!std::is_integral_v<Element>) {
      if (weight.format == Format::bitmap) return visit(Reader<Format::bitmap, Element>(weight), element);
    }
    visit(Reader<Format::masked, Element>(weight), element);
  });
}

template <class Read, class Element>
struct Expand {
  Read read;
  Matrices<Element> dense;
  bool aligned;

  __device__ void operator()(int64_t /*matrix*/, int64_t row, int64_t eighth) const {
    const int64_t column = 8 * eighth;
    const Run<Element, 8> run = read(row, column);
    Element* first = &dense(0, row, column);
    if (aligned && column + 8 <= dense.columns) {
      *reinterpret_cast<Run<Element, 8>*>(first) = run;
      return;
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      if (column + n < dense.columns) first[n * dense.column_stride] = run.item[n];
    }
  }
};

inline constexpr int kStreamedRows = 2;
inline constexpr int kStreamThreads = 128;

// A warp takes a few rows and a few tokens. Neighbouring warps take the same rows, and find them in the cache.
template <class Read, class Element>
__global__ void __launch_bounds__(kStreamThreads, 4)
    stream_kernel(const Read read, const AnyMatrices x, const __grid_constant__ Epilogue epilogue,
                  const Numbering warps) {
  using Sum = SumOf<Element>;
  if (global_thread() / kWarp >= warps.count()) return;
  const Position at = warps[global_thread() / kWarp];
  const int64_t top = at.row * kStreamedRows;
  const int64_t first_token = at.column * kStreamedTokens;
  const int lane = threadIdx.x % kWarp;
  const auto tokens = static_cast<int>(at_most<int64_t>(x.rows - first_token, kStreamedTokens));
  Sum sums[kStreamedRows][kStreamedTokens] = {};
#pragma unroll 2
  for (int64_t column = 8 * lane; column < x.columns; column += 8 * kWarp) {
    Run<Element, 8> weights[kStreamedRows];
#pragma unroll
    for (int row = 0; row < kStreamedRows; ++row) weights[row] = read(at_most(top + row, read.weight.rows - 1), column);
#pragma unroll
    for (int token = 0; token < kStreamedTokens; ++token) {
      if (token >= tokens) break;
      const auto inputs = read_eight<Element>(x, true, first_token + token, column);
#pragma unroll
      for (int row = 0; row < kStreamedRows; ++row) {
        Sum part = 0;
#pragma unroll
        for (int n = 0; n < 8; ++n) part += Sum(weights[row].item[n]) * Sum(inputs.item[n]);
        sums[row][token] += part;
      }
    }
  }
  Sum own = 0;
#pragma unroll
  for (int n = 0; n < kStreamedRows * kStreamedTokens; ++n) {
    const Sum sum = lanes_sum(sums[n % kStreamedRows][n / kStreamedRows], kWarp);
    if (lane == n) own = sum;
  }
  const int64_t row = top + lane % kStreamedRows;
  if (lane / kStreamedRows < tokens && row < read.weight.rows)
    epilogue.apply(first_token + lane / kStreamedRows, row, own);
}

}  // namespace

void expand(const Call& call, const AnyWeight& weight, const AnyMatrices& dense) {
  call.note("expanded weight");
  const Layout& order = weight.format == Format::masked ? weight.values : dense;
  const Layout eighths{{1, weight.rows, ceil_div(dense.columns, 8)}, 0, order.row_stride, order.column_stride};
  with_reader(weight, [&]<class Read, class Element>(const Read& read, Element) {
    for_each(call, eighths, Expand<Read, Element>{read, dense.as<Element>(), has_aligned_rows(dense)});
  });
}

Held<AnyMatrices> expanded(const Call& call, const AnyWeight& weight) {
  // Rows that start on whole cache lines load fastest.
  Held<AnyMatrices> dense = call.scratch(weight.values.dtype, weight.shape(), 128 / size_of(weight.values.dtype));
  // Copies take 16 bytes at a time, so the last 16 of each row are all written.
  dense.columns = round_up(weight.columns, 16 / size_of(dense.dtype));
  expand(call, weight, dense);
  dense.columns = weight.columns;
  return dense;
}

void stream_weight(const Call& call, const Linear& problem) {
  call.note("streamed weight");
  const Numbering warps({1, ceil_div(problem.weight.rows, kStreamedRows), ceil_div(problem.x.rows, kStreamedTokens)});
  with_reader(problem.weight, [&]<class Read, class Element>(const Read& read, Element) {
    launch<stream_kernel<Read, Element>>(call, {ceil_div(warps.count(), kStreamThreads / kWarp), kStreamThreads}, read,
                                         problem.x, problem.epilogue, warps);
  });
}

}  // namespace sparring::cuda::linear
