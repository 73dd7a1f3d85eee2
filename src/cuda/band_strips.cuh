// The schedule for narrow bands, which memory bounds: a block stages a strip of both operands once, and writes each
// output of its rows once.
//
// Lines lie in shared memory in groups of four, each group holding just the k that its lines reach. A thread multiplies
// one group of x with one of y. Neighbouring threads take the same diagonal of groups, so their loops are equally long.
#pragma once

#include "cuda/band_rules.cuh"

namespace sparring::cuda::band::strips {

// One operand's share of a strip. Line l reaches k = l ... l + width - 1, both counted from the strip's corner.
struct Side {
  int lines;
  int width;
  int pitch;  // odd, so that neighbouring groups use different banks
  bool along_depth;
  Divisor by_width;

  Side() = default;
  Side(int lines, int64_t width, const Layout& layout)
      : lines(lines),
        width(static_cast<int>(width)),
        pitch((this->width + 3) | 1),
        along_depth(std::abs(layout.column_stride) <= std::abs(layout.row_stride)),
        by_width(width) {}
  [[nodiscard]] SPARRING_INLINE int size() const { return lines / 4 * pitch; }
};

struct Plan {
  Side x, y, out;
  int diagonals;  // of groups
  int group_bits;
  Numbering strips;
  int bytes;

  // The slot of a result. The skew spreads the rows of neighbouring threads over the banks.
  [[nodiscard]] SPARRING_INLINE int result_slot(int row, int slot) const { return row * out.width + slot + row / 4; }
};

// Calls visit(line, k, value) for each element that exists. AtOnce loads are in flight before the first is used.
template <int AtOnce = 4, class Load, class Visit>
__device__ __forceinline__ void gather(const Side& side, Span lines, Span depths, const Load& load,
                                       const Visit& visit) {
  const Span outer = side.along_depth ? lines : depths;
  const int end = outer.end * side.width;
  for (int first = outer.begin * side.width + threadIdx.x; first < end; first += AtOnce * kThreads) {
    std::remove_cvref_t<decltype(load(0, 0))> values[AtOnce];
    int line[AtOnce], k[AtOnce];
    bool exists[AtOnce];
#pragma unroll
    for (int n = 0; n < AtOnce; ++n) {
      const int index = first + n * kThreads;
      const int major = side.by_width.divide(index);
      const int minor = major + (index - major * side.width);
      line[n] = side.along_depth ? major : minor - (side.width - 1);
      k[n] = side.along_depth ? minor : major;
      exists[n] = lines.has(line[n]) && depths.has(k[n]);
      if (exists[n]) values[n] = load(line[n], k[n]);
    }
#pragma unroll
    for (int n = 0; n < AtOnce; ++n) {
      if (exists[n]) visit(line[n], k[n], values[n]);
    }
  }
}

template <class Element>
__device__ __forceinline__ void pad(Four<Element>* groups, const Side& side, Element padding) {
  for (int index = threadIdx.x; index < side.size(); index += kThreads)
    groups[index] = {{padding, padding, padding, padding}};
}

template <class Element>
__device__ __forceinline__ Element& element_of(Four<Element>* groups, const Side& side, int line, int k) {
  return groups[(line >> 2) * (side.pitch - 4) + k].line[line & 3];
}

// Replaces each line of both operands by exp(line - its maximum). y's groups follow x's, and so do its shifts.
template <class T>
__device__ __forceinline__ void shift_lines(const Plan& plan, Four<T>* x, Four<T>* y, T* shifts) {
  for (int line = threadIdx.x; line < plan.x.lines + plan.y.lines; line += kThreads) {
    const bool of_x = line < plan.x.lines;
    const int own = of_x ? line : line - plan.x.lines;
    const int count = (of_x ? plan.x.width : plan.y.width) + 3;
    T* values = (of_x ? x + (own >> 2) * plan.x.pitch : y + (own >> 2) * plan.y.pitch)->line + (own & 3);
    Extent<T> extent;
#pragma unroll 4
    for (int k = 0; k < count; ++k) extent.highest = std::fmax(extent.highest, values[4 * k]);
    const T shift = shifts[line] = extent.shift();
#pragma unroll 4
    for (int k = 0; k < count; ++k) values[4 * k] = fast_exp(values[4 * k] - shift);
  }
  __syncthreads();
}

template <class Rule>
__device__ __forceinline__ void multiply(const Plan& plan, const Four<typename Rule::X>* x,
                                         const Four<typename Rule::Value>* y, int lag, typename Rule::Result* results) {
  for (int task = threadIdx.x; task < plan.diagonals << plan.group_bits; task += kThreads) {
    const int diagonal = task >> plan.group_bits;
    const int group = task - (diagonal << plan.group_bits);
    const int offset = lag - 4 * diagonal;
    const auto* left = x + group * plan.x.pitch;
    const auto* right = y + (group + diagonal) * plan.y.pitch + offset;
    auto* own = results + plan.result_slot(4 * group, 4 * diagonal);
    const auto each_cell = [&](const auto& visit) {
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        const int slot = n % 4 - n / 4;
        visit(n, static_cast<unsigned>(4 * diagonal + slot) < plan.out.width, n / 4 * plan.out.width + slot);
      }
    };

    typename Rule::Cell cells[16];
    each_cell([&](int n, bool stored, int at) {
      cells[n] = Rule::start(Rule::kReadsOwn && stored ? own[at] : typename Rule::Result{});
    });
    const int end = min(plan.x.width + 3, plan.y.width + 3 - offset);
#pragma unroll 2
    for (int k = max(0, -offset); k < end; ++k) {
      const auto xs = left[k];
      const auto ys = right[k];
#pragma unroll
      for (int n = 0; n < 16; ++n) Rule::step(cells[n], xs.line[n / 4], ys.line[n % 4], 4 * group + k);
    }
    each_cell([&](int n, bool stored, int at) {
      if (stored) own[at] = Rule::result(cells[n]);
    });
  }
}

template <class Rule>
__global__ void __launch_bounds__(kThreads, sizeof(typename Rule::Value) == 4 ? (Rule::kReadsOwn ? 3 : 4) : 2)
    kernel(const __grid_constant__ Rule rule, const __grid_constant__ Bands bands, const __grid_constant__ Plan plan) {
  using T = typename Rule::Value;
  auto* x = dynamic_shared<Four<typename Rule::X>>();
  auto* y = reinterpret_cast<Four<T>*>(x + plan.x.size());
  auto* shifts = reinterpret_cast<T*>(y + plan.y.size());
  auto* results = reinterpret_cast<typename Rule::Result*>(shifts + plan.x.lines + plan.y.lines);

  const Position strip = plan.strips[blockIdx.x];
  const Interval whole{0, rule.out.rows};
  const int64_t top = strip.row * plan.x.lines;
  const Position corner{strip.matrix, top, top - bands.out.lower};
  const int64_t x_first = top - bands.a.lower;
  const int64_t y_first = corner.column - bands.b.upper;
  const Span rows(whole, top, plan.x.lines);
  const Span columns(whole, corner.column, plan.y.lines);
  const Interval depths = bands.a.reach({top, top + plan.x.lines}) & whole;

  pad(x, plan.x, Rule::x_padding());
  pad(y, plan.y, Rule::y_padding());
  __syncthreads();
  Watch<T> x_watch, y_watch;
  gather(plan.x, rows, Span(depths, x_first, plan.x.lines + plan.x.width), rule.x_from({strip.matrix, top, x_first}),
         [&](int line, int k, auto value) {
           element_of(x, plan.x, line, k) = value;
           if constexpr (Rule::kWatches) x_watch.see(value);
         });
  gather(plan.y, columns, Span(depths, y_first, plan.y.lines + plan.y.width),
         rule.y_from({strip.matrix, corner.column, y_first}), [&](int line, int k, T value) {
           element_of(y, plan.y, line, k) = value;
           if constexpr (Rule::kWatches) y_watch.see(value);
         });
  if constexpr (Rule::kReadsOwn) {
    gather(plan.out, rows, columns, rule.own_from(corner),
           [&](int row, int column, T value) { results[plan.result_slot(row, column - row)] = value; });
  }
  bool spoilt = false;
  if constexpr (Rule::kWatches) spoilt = Rule::spoils(x_watch, y_watch);
  __syncthreads();
  if constexpr (Rule::kShiftsLines) shift_lines(plan, x, y, shifts);

  multiply<Rule>(plan, x, y, static_cast<int>(x_first - y_first), results);
  __syncthreads();

  const auto store = output_store(rule, corner, x_first);
  const auto stored = [&](int row, int column) {
    const T shift = Rule::kShiftsLines ? shifts[row] + shifts[plan.x.lines + column] : 0;
    return store(row, column, results[plan.result_slot(row, column - row)], shift) && !spoilt;
  };
  const auto position = [](int, int) { return 0; };
  bool all_stored = true;
  gather(plan.out, rows, columns, position, [&](int row, int column, int) { all_stored &= stored(row, column); });
  if (all_stored) return;
  // A thread meets the same outputs again, so these stores follow the ones above.
  gather<1>(plan.out, rows, columns, position, [&](int row, int column, int) {
    if (!stored(row, column)) compute_exactly(rule, bands, {strip.matrix, top + row, corner.column + column});
  });
}

// Returns false if the bands are too wide for a strip.
template <class Rule>
bool run(const Call& call, const Rule& rule, const Bands& bands) {
  using T = typename Rule::Value;
  if (std::max({bands.a.width(), bands.b.width(), bands.out.width()}) > 256) return false;
  // The tallest strip that leaves room for several blocks on a multiprocessor; failing that, the shortest.
  constexpr int kRoomyBytes = 56 * 1024;
  constexpr int kShortest = 32;
  for (int rows = 256; rows >= kShortest; rows /= 2) {
    Plan plan;
    plan.diagonals = static_cast<int>(ceil_div(bands.out.width() + 3, 4));
    plan.group_bits = std::countr_zero(static_cast<unsigned>(rows / 4));
    plan.x = Side(rows, bands.a.width(), rule.x);
    plan.y = Side(rows + 4 * (plan.diagonals - 1), bands.b.width(), rule.y);
    plan.out = Side(rows, bands.out.width(), rule.out);
    plan.strips = Numbering({rule.out.batch, ceil_div(rule.out.rows, rows), 1});
    plan.bytes = static_cast<int>(plan.x.size() * sizeof(Four<typename Rule::X>) + plan.y.size() * sizeof(Four<T>) +
                                  (plan.x.lines + plan.y.lines) * sizeof(T) +
                                  plan.result_slot(rows, 0) * sizeof(typename Rule::Result));
    const bool fills_gpu = plan.strips.count() >= 2 * gpu(call).multiprocessors;
    const int room = Rule::kReadsOwn ? kRoomyBytes * 4 / 3 : kRoomyBytes;
    if (rows == kShortest ? plan.bytes <= kPortableSharedBytes : plan.bytes <= room && fills_gpu) {
      launch<kernel<Rule>>(call, {plan.strips.count(), kThreads, plan.bytes}, rule, bands, plan);
      return true;
    }
  }
  return false;
}

}  // namespace sparring::cuda::band::strips
