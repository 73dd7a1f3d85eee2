// Hopper's grouped products with float8 weights.
#include "cuda/blocks/float8_loader.cuh"
#include "cuda/blocks/tile_jobs.cuh"
#include "cuda/gemm/warpgroup_mma_sm90.cuh"

void sparring::cuda::blocks::multiply_float8_hopper(const Call& call, const BlockProduct& problem,
                                                    const Routed& routed) {
  multiply_on<kWideTile, WarpgroupMma, Float8Loader>(call, problem, routed);
}
