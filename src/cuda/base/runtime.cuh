// Devices, errors and launches.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>

#include "core/base/backend.h"

namespace sparring::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xffffffffU;
inline constexpr int kThreads = 256;
inline constexpr int kMaxDevices = 64;
// The most shared memory that a block can have on every supported GPU.
inline constexpr int kPortableSharedBytes = 99 * 1024;

void check(cudaError_t status, const char* action);

// Looked up and not linked, so that the library loads where there is no driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), "find a driver function");
  if (function == nullptr) check(cudaErrorInsufficientDriver, "find a driver function");
  return reinterpret_cast<Function*>(function);
}

struct Gpu {
  int multiprocessors;
  bool runs_hopper_kernels;
  bool has_fast_float64;
  int most_shared_bytes;  // of a block, static and dynamic together
};

const Gpu& gpu(int device_index);
inline const Gpu& gpu(const Call& call) { return gpu(call.device.index); }
inline cudaStream_t stream_of(const Call& call) { return static_cast<cudaStream_t>(call.context.stream); }

struct Grid {
  int64_t blocks;
  int threads = kThreads;
  int shared_bytes = 0;
  // These two need sm_90. A kernel that starts early must call `await_earlier_kernels` before it touches global memory.
  int cluster = 1;
  bool starts_early = false;
  // All blocks are resident at once, and may wait for each other.
  bool cooperates = false;
};

// For the kernels that begin with `await_earlier_kernels`.
inline Grid early(const Call& call, Grid grid) {
  grid.starts_early = gpu(call).runs_hopper_kernels;
  return grid;
}

// `has_room` is the kernel's own, with a flag for each device.
[[nodiscard]] cudaError_t try_launch_erased(const Call& call, const void* kernel, std::atomic<bool>* has_room,
                                            const Grid& grid, void** arguments);

template <auto Kernel, class... Arguments>
[[nodiscard]] cudaError_t try_launch(const Call& call, Grid grid, const Arguments&... arguments) {
  static std::atomic<bool> has_room[kMaxDevices];
  return [&]<class... Parameters>(void (*kernel)(Parameters...)) {
    return [&](Parameters... converted) {
      void* pointers[] = {static_cast<void*>(&converted)...};
      return try_launch_erased(call, reinterpret_cast<const void*>(kernel), has_room, grid, pointers);
    }(arguments...);
  }(Kernel);
}

template <auto Kernel, class... Arguments>
void launch(const Call& call, Grid grid, const Arguments&... arguments) {
  check(try_launch<Kernel>(call, grid, arguments...), "launch a kernel");
}

// For a kernel that works with any number of blocks, if they are all resident. A process may have only some of the
// multiprocessors, as under MPS or in a green context, so the number is halved until it fits. Returns whether any did.
template <auto Kernel, class... Arguments>
[[nodiscard]] bool launch_cooperative(const Call& call, Grid grid, const Arguments&... arguments) {
  for (grid.cooperates = true; grid.blocks > 0; grid.blocks /= 2) {
    const cudaError_t status = try_launch<Kernel>(call, grid, arguments...);
    if (status != cudaErrorCooperativeLaunchTooLarge && status != cudaErrorNotSupported) {
      check(status, "launch a kernel");
      return true;
    }
    cudaGetLastError();
  }
  return false;
}

// Also lets the next kernel start early, if it asks to.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }

template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ __align__(16) unsigned char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

}  // namespace sparring::cuda
