// Whether a GPU can run this build's kernels. Asking CUDA itself would make a context on the GPU, which costs memory
// there. Plain C++, so that it is tested without a GPU.
#pragma once

#include <cstdlib>
#include <sstream>
#include <string>

namespace sparring::cuda {

// Versions are as CUDA numbers them: 12080 is 12.8.
inline std::string version_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// Why the driver cannot serve this toolkit's runtime, or nothing. Its version is 0 if there is none.
inline std::string driver_obstacle(int driver, int toolkit) {
  if (driver == 0) return "there is no NVIDIA driver";
  if (driver / 1000 >= toolkit / 1000) return "";
  return "the driver is for CUDA " + version_name(driver) + ", and this build is from CUDA " + version_name(toolkit) +
         ". Update the driver, or rebuild with an older toolkit";
}

// Why a GPU has no kernels, or nothing. `capability` is as 86, and `built` as `cuda_architectures()` gives it.
inline std::string gpu_obstacle(int capability, const std::string& built, int driver, int toolkit) {
  const std::string name = "sm_" + std::to_string(capability);
  if (capability < 80) return "expected a GPU of sm_80 or later, got " + name;
  bool has_ptx = false;
  std::istringstream words(built);
  for (std::string word; words >> word;) {
    char* suffix = nullptr;
    const auto number = std::strtol(word.c_str() + word.find('_') + 1, &suffix, 10);
    if (*suffix == 'a' ? number != capability : number > capability) continue;
    if (word.starts_with("sm_") && number / 10 == capability / 10) return "";
    has_ptx |= word.starts_with("compute_") || word.ends_with("+ptx");
  }
  if (!has_ptx)
    return "this build has kernels for " + built + ", and none for " + name + ". Rebuild it on this machine";
  if (driver >= toolkit) return "";
  return "this build has only PTX for " + name + ", which needs a driver for CUDA " + version_name(toolkit) + ", not " +
         version_name(driver) + ". Update the driver, or rebuild on this machine";
}

}  // namespace sparring::cuda
