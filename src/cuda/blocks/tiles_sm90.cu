// Hopper's grouped products.
#include "cuda/blocks/tile_jobs.cuh"
#include "cuda/blocks/tma_loader_sm90.cuh"
#include "cuda/gemm/warpgroup_mma_sm90.cuh"

namespace sparring::cuda::blocks {

using Mma = WarpgroupMma;

void multiply_hopper(const Call& call, const BlockProduct& problem, Method method, const Routed& routed) {
  if (!suits_tma(problem.weight, problem.choices))
    return multiply_on<kSquareTile, Mma, ThreadLoader>(call, problem, routed);
  if (method == Method::narrow_tiles) return multiply_on<kNarrowTile, Mma, PlainTmaLoader>(call, problem, routed);
  multiply_on<kWideTile, Mma, PlainTmaLoader>(call, problem, routed);
}

void outer_hopper(const Call& call, const BlockOuter& problem) {
  const auto tiles = [&](TileSize size) {
    return ceil_div(problem.grad.columns, size.members) * ceil_div(problem.x.columns, size.columns);
  };
  if (tiles(kNarrowTile) <= 3 * tiles(kWideTile)) return outer_on<kNarrowTile, Mma>(call, problem);
  outer_on<kWideTile, Mma>(call, problem);
}

}  // namespace sparring::cuda::blocks
