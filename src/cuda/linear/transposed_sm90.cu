// Hopper's kernels for a 2:4 weight's transpose.
#include "cuda/linear/tiles_sm90.cuh"
#include "cuda/linear/transposed_tiles.cuh"

namespace sparring::cuda::linear {

template void launch_hopper<Loading::sparse24_transposed>(const Call&, const Linear&, const TilePlan&);

}  // namespace sparring::cuda::linear
