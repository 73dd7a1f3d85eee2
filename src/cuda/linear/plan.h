// From a linear layer's shape to the tiles that run it. Plain C++, so that it is tested without a GPU.
#pragma once

#include <span>

#include "cuda/gemm/plan.h"

namespace sparring::cuda::linear {

// How a tile of the weight reaches the tensor cores. The two masks are boolean, and of the weight's type. A ragged
// weight or mask has rows that do not start on 16-byte boundaries.
enum class Loading {
  sparse24,
  bitmap,
  selected,
  multiplied,
  ragged_selected,
  ragged_multiplied,
  dense,
  sparse24_transposed
};

constexpr bool is_ragged(Loading loading) {
  return loading == Loading::ragged_selected || loading == Loading::ragged_multiplied;
}

struct TileSize {
  int rows;
  int tokens;
  int panels;
  int shifts = 1;
};

namespace sizes {
inline constexpr TileSize kHopperSparse24[] = {{64, 16, 4},  {64, 64, 4},   {128, 32, 2},
                                               {128, 64, 2}, {128, 128, 2}, {128, 256, 1}};
inline constexpr TileSize kHopperBitmap[] = {{64, 16, 2, 2}, {128, 16, 2, 2}, {128, 32, 2, 2},
                                             {128, 64, 2},   {128, 128, 2},   {128, 256, 2}};
inline constexpr TileSize kHopperMasked[] = {{64, 16, 2}, {128, 16, 2}, {128, 64, 1}, {128, 128, 1}, {128, 256, 1}};
inline constexpr TileSize kHopperRagged[] = {{128, 32, 1, 2}, {128, 256, 1}};
inline constexpr TileSize kHopperDense[] = {{128, 16, 2}, {128, 128, 1}, {128, 192, 1}, {128, 256, 1}};
inline constexpr TileSize kHopperTransposed[] = {{256, 16, 2}, {256, 64, 1}, {256, 128, 1}};
inline constexpr TileSize kPortableSparse24[] = {{64, 16, 2}, {128, 64, 2}, {256, 96, 1}};
inline constexpr TileSize kPortableBitmap[] = {{64, 16, 2, 2}, {64, 64, 2}};
inline constexpr TileSize kPortableMasked[] = {{64, 16, 1}, {128, 64, 1}};
inline constexpr TileSize kPortableRagged[] = {{64, 32, 2, 2}, {128, 64, 1}};
inline constexpr TileSize kPortableDense[] = {{64, 16, 2}, {256, 64, 1}};
inline constexpr TileSize kPortableTransposed[] = {{256, 16, 1}, {256, 64, 1}};
}  // namespace sizes

// Each of these is a kernel for each dtype.
constexpr std::span<const TileSize> tile_sizes(Loading loading, bool hopper) {
  using List = std::span<const TileSize>;
  if (is_ragged(loading)) return hopper ? List(sizes::kHopperRagged) : List(sizes::kPortableRagged);
  switch (loading) {
    case Loading::sparse24:
      return hopper ? List(sizes::kHopperSparse24) : List(sizes::kPortableSparse24);
    case Loading::bitmap:
      return hopper ? List(sizes::kHopperBitmap) : List(sizes::kPortableBitmap);
    case Loading::dense:
      return hopper ? List(sizes::kHopperDense) : List(sizes::kPortableDense);
    case Loading::sparse24_transposed:
      return hopper ? List(sizes::kHopperTransposed) : List(sizes::kPortableTransposed);
    default:
      return hopper ? List(sizes::kHopperMasked) : List(sizes::kPortableMasked);
  }
}

struct Problem {
  Loading loading;
  int64_t tokens;
  int64_t rows;
  int64_t row_bytes;  // of x
};

struct Machine {
  int multiprocessors;
  bool hopper;
};

// Tiles of fewer tokens are never paired.
inline constexpr int kPairedTokens = 128;

struct TilePlan {
  int size;     // an index into `tile_sizes`
  Split steps;  // several parts leave partial sums, which a second kernel adds
  int cluster;  // neighbouring blocks that share the loads of x: 1 or 2
  int band;     // tiles of tokens that go through all the rows together, so that they stay in L2
};

// A rough time in cycles, with constants that were fitted on an H100. A step is bound by the tensor cores, by the rate
// at which one multiprocessor takes in data, or by decoding.
inline double estimate_cycles(const Problem& problem, const Machine& machine, const TilePlan& plan) {
  const TileSize size = tile_sizes(problem.loading, machine.hopper)[plan.size];
  constexpr double kWeightBytes[] = {0.5625, 0.5, 1.5, 2, 1.5, 2, 1, 0.5625};  // for each byte of a dense weight
  const double weight_bytes = kWeightBytes[static_cast<int>(problem.loading)] * size.rows * size.panels * kPanelBytes;
  const auto tokens = static_cast<double>(std::min<int64_t>(size.tokens, problem.tokens));
  // Ragged rows straddle sectors and cache lines, and come in small copies.
  const double taken_in = weight_bytes * (is_ragged(problem.loading) ? 3.5 : 1) + tokens * size.panels * kPanelBytes;
  const double instructions = size.rows / 64.0 * size.panels * (problem.loading == Loading::sparse24 ? 2 : 4);
  const double multiplying = instructions * (size.tokens / 2.0 + 16) * (machine.hopper ? 1 : 2);
  const double decoding = problem.loading == Loading::bitmap ? 3.5 * size.rows * size.panels : 0;
  const double step = std::max(multiplying + decoding, taken_in / 54) + taken_in / 400;

  const int64_t down = ceil_div(problem.rows, size.rows);
  const int64_t tiles = round_up(down, plan.cluster) * ceil_div(problem.tokens, size.tokens) * plan.steps.count;
  const auto steps = static_cast<double>(plan.steps.length);
  const auto waves = static_cast<double>(ceil_div(tiles, machine.multiprocessors));
  const double busiest = waves * (steps * step + size.rows * tokens / 12);
  const double idle = std::max(0.0, 1 - static_cast<double>(tiles) / machine.multiprocessors);
  const double from_memory =
      static_cast<double>(down * plan.steps.count) * steps * weight_bytes / 1650 * (1 + 0.25 * idle);
  const auto partial_sums = static_cast<double>(plan.steps.count * problem.tokens * problem.rows);
  return std::max(busiest, from_memory) + 0.05 * busiest + (plan.steps.count > 1 ? 5500 + partial_sums / 250 : 0);
}

inline TilePlan plan_for(const Problem& problem, const Machine& machine, int index, int64_t parts, int cluster) {
  constexpr int64_t kBandBytes = 14 << 20;
  const TileSize size = tile_sizes(problem.loading, machine.hopper)[index];
  const int64_t across = ceil_div(problem.tokens, size.tokens);
  const int64_t widest = std::max<int64_t>(kBandBytes / (size.tokens * problem.row_bytes), 8);
  return {index, split_depth(ceil_div(problem.row_bytes, size.panels * kPanelBytes), parts, 1, 2), cluster,
          static_cast<int>(ceil_div(across, ceil_div(across, widest)))};
}

inline TilePlan plan_tiles(const Problem& problem, const Machine& machine) {
  const auto sizes = tile_sizes(problem.loading, machine.hopper);
  TilePlan best{};
  double least = kInfinity<double>;
  for (int index = 0; index < static_cast<int>(sizes.size()); ++index) {
    const TileSize size = sizes[index];
    const int64_t tiles = ceil_div(problem.rows, size.rows) * ceil_div(problem.tokens, size.tokens);
    // Pairs save traffic and so power, but take longer to start.
    const bool is_long =
        tiles > 3 * machine.multiprocessors && size.tokens >= kPairedTokens && problem.rows >= 16 * size.rows;
    const int cluster = machine.hopper && is_long && problem.tokens >= size.tokens ? 2 : 1;
    for (const int64_t parts : {int64_t{1}, machine.multiprocessors / tiles}) {
      if (parts < 1) continue;
      const TilePlan plan = plan_for(problem, machine, index, parts, cluster);
      if (const double cycles = estimate_cycles(problem, machine, plan); cycles < least) {
        least = cycles;
        best = plan;
      }
    }
  }
  return best;
}

// With enough tokens, it is faster to write the dense weight once than to apply the mask for each tile of tokens.
inline bool expands_first(const Problem& problem, const Machine& machine) {
  if (problem.loading == Loading::sparse24 || problem.loading == Loading::dense) return false;
  if (problem.loading == Loading::sparse24_transposed) return problem.tokens > (machine.hopper ? 2048 : 256);
  if (is_ragged(problem.loading)) return problem.tokens > (machine.hopper ? 512 : 64);
  return problem.tokens > (machine.hopper ? 1024 : 256);
}

}  // namespace sparring::cuda::linear
