// Descriptions of arrays for TMA.
#include <stdexcept>
#include <string>

#include "cuda/ptx/tma_sm90.cuh"

namespace sparring::cuda {

CUtensorMap map_array(const void* data, std::span<const int64_t> sizes, std::span<const int64_t> pitches, int box_rows,
                      int box_bytes, bool swizzled, bool reads_ahead) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const int element = swizzled ? 1 : 8;
  cuuint64_t counts[4] = {static_cast<cuuint64_t>(sizes[0] / element)};
  cuuint64_t strides[3] = {};
  for (size_t axis = 1; axis < sizes.size(); ++axis) {
    counts[axis] = sizes[axis];
    strides[axis - 1] = sizes[axis] == 1 ? round_up(sizes[0], 16) : pitches[axis - 1];
  }
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_bytes / element), static_cast<cuuint32_t>(box_rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const CUtensorMapSwizzle swizzle = !swizzled          ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                                                        : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, swizzled ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT64, sizes.size(),
             const_cast<void*>(data), counts, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("sparring: CUDA could not describe an array to TMA: error " + std::to_string(status));
  }
  return map;
}

}  // namespace sparring::cuda
