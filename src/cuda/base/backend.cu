#include <cuda.h>

#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <string>

#include "core/base/entry_points.h"
#include "cuda/base/current_device.h"
#include "cuda/base/fitness.h"
#include "cuda/base/runtime.cuh"

namespace sparring::cuda {
namespace {

bool portable_path_is_forced() {
  const char* setting = std::getenv("SPARRING_CUDA_PATH");
  const std::string forced = setting != nullptr ? setting : "";
  if (!forced.empty() && forced != "portable") {
    throw std::invalid_argument("SPARRING_CUDA_PATH: expected 'portable' or nothing, got '" + forced + "'");
  }
  return !forced.empty();
}

// As `cuda_architectures()` gives them. It is set when the library is loaded.
const char* built_architectures = "";

void refuse_if(const std::string& obstacle) {
  if (!obstacle.empty()) throw std::runtime_error("sparring: " + obstacle);
}

Gpu describe_gpu(int device_index) {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "query the driver");
  refuse_if(driver_obstacle(driver, CUDART_VERSION));
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device_index), "query the device");
    return value;
  };
  const int capability =
      10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
  refuse_if(gpu_obstacle(capability, built_architectures, driver, CUDART_VERSION));
  return {attribute(cudaDevAttrMultiProcessorCount), !portable_path_is_forced() && SPARRING_HOPPER && capability == 90,
          attribute(cudaDevAttrSingleToDoublePrecisionPerfRatio) <= 4,
          portable_path_is_forced() ? kPortableSharedBytes : attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

const char* path(int device_index) { return gpu(device_index).runs_hopper_kernels ? "hopper" : "portable"; }

class Runtime {
 public:
  static const Runtime& get() {
    static const Runtime runtime;
    return runtime;
  }

  [[nodiscard]] void* current_context() const {
    CUcontext context = nullptr;
    return get_context_(&context) == CUDA_SUCCESS ? context : nullptr;
  }
  static int current_device() {
    int index = 0;
    check(cudaGetDevice(&index), "find the current device");
    return index;
  }
  static void select_device(int index) { check(cudaSetDevice(index), "select the device"); }
  void restore_context(void* context) const noexcept { set_context_(static_cast<CUcontext>(context)); }

 private:
  decltype(&cuCtxGetCurrent) get_context_ = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set_context_ = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

DeviceSwitch enter(int device_index) {
  gpu(device_index);
  return enter_device(Runtime::get(), device_index);
}

// NOLINTNEXTLINE(bugprone-exception-escape): `enter` has made the runtime
void leave(const DeviceSwitch& entered) noexcept { leave_device(Runtime::get(), entered); }

std::shared_ptr<void> allocate(const Call& call, size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes, stream_of(call)), "allocate scratch memory");
  return {memory, [stream = stream_of(call)](void* pointer) { cudaFreeAsync(pointer, stream); }};
}

int64_t fetch(const Call& call, const int64_t* source) {
  int64_t value = 0;
  check(cudaMemcpyAsync(&value, source, sizeof value, cudaMemcpyDeviceToHost, stream_of(call)), "read a result");
  check(cudaStreamSynchronize(stream_of(call)), "wait for a result");
  return value;
}

bool can_wait(const Call& call) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream_of(call), &status), "query the stream");
  return status == cudaStreamCaptureStatusNone;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this error as its own
  throw std::runtime_error(std::string("sparring: CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

cudaError_t try_launch_erased(const Call& call, const void* kernel, std::atomic<bool>* has_room, const Grid& grid,
                              void** arguments) {
  if (grid.shared_bytes > 0 && !has_room[call.device.index].load(std::memory_order_acquire)) {
    cudaFuncAttributes own{};
    check(cudaFuncGetAttributes(&own, kernel), "query a kernel");
    const int room = gpu(call).most_shared_bytes - static_cast<int>(own.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room), "reserve shared memory");
    has_room[call.device.index].store(true, std::memory_order_release);
  }
  if (grid.blocks > INT32_MAX) check(cudaErrorInvalidConfiguration, "launch 2^31 blocks or more");
  cudaLaunchAttribute attributes[3]{};
  unsigned count = 0;
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (grid.starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cooperates) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  }
  const cudaLaunchConfig_t config{dim3(static_cast<unsigned>(grid.blocks)),
                                  dim3(grid.threads),
                                  static_cast<size_t>(grid.shared_bytes),
                                  stream_of(call),
                                  attributes,
                                  count};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

const Gpu& gpu(int device_index) {
  static Gpu gpus[kMaxDevices];
  static std::atomic<bool> known[kMaxDevices];
  static std::mutex mutex;
  if (device_index < 0 || device_index >= kMaxDevices) {
    throw std::invalid_argument("device: expected a CUDA index from 0 to " + std::to_string(kMaxDevices - 1) +
                                ", got " + std::to_string(device_index));
  }
  if (!known[device_index].load(std::memory_order_acquire)) {
    const std::lock_guard lock(mutex);
    if (!known[device_index]) gpus[device_index] = describe_gpu(device_index);
    known[device_index].store(true, std::memory_order_release);
  }
  return gpus[device_index];
}

}  // namespace sparring::cuda

// Null for a caller of another version, whose tables may differ.
extern "C" SPARRING_API const sparring::Backend* sparring_cuda_backend(const char* version, const char* architectures) {
  using namespace sparring::cuda;
  if (std::string_view(version) != SPARRING_VERSION) return nullptr;
  built_architectures = architectures;
  static constexpr sparring::Backend kBackend{
      .path = path,
      .enter_device = enter,
      .leave_device = leave,
      .allocate = allocate,
      .fill = fill,
      .copy = copy,
      .fetch = fetch,
      .can_wait = can_wait,
      .gemm = gemm,
      .gemm_takes_half_types = true,
      .families = getters_of(sparring::Families{}),
  };
  return &kBackend;
}
