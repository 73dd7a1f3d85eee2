// The grouped products on sm_80 and later.
#include "cuda/blocks/tile_jobs.cuh"
#include "cuda/gemm/warp_mma.cuh"

namespace sparring::cuda::blocks {

void multiply_portable(const Call& call, const BlockProduct& problem, const Routed& routed) {
  multiply_on<kSquareTile, WarpMma, ThreadLoader>(call, problem, routed);
}

void outer_portable(const Call& call, const BlockOuter& problem) { outer_on<kSquareTile, WarpMma>(call, problem); }

}  // namespace sparring::cuda::blocks
