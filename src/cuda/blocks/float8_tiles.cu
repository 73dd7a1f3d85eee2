// Grouped products with float8 weights on sm_80 and later.
#include "cuda/blocks/float8_loader.cuh"
#include "cuda/blocks/tile_jobs.cuh"
#include "cuda/gemm/warp_mma.cuh"

void sparring::cuda::blocks::multiply_float8_portable(const Call& call, const BlockProduct& problem,
                                                      const Routed& routed) {
  multiply_on<kSquareTile, WarpMma, Float8Loader>(call, problem, routed);
}
