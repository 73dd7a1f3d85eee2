// What SPARRING_LOG=1 prints about a call: the kernels that were chosen, and how many outputs took a slower path.
#pragma once

#include <memory>
#include <string>

#include "core/base/matrices.h"

namespace sparring {

// A counter in the device's memory. Without a log there is none, and adding does nothing.
struct Tally {
  int64_t* count = nullptr;

  SPARRING_INLINE explicit operator bool() const { return count != nullptr; }
  SPARRING_INLINE void add(int64_t outputs) const {
    if (count == nullptr) return;
#ifdef __CUDA_ARCH__
    atomicAdd(reinterpret_cast<unsigned long long*>(count), outputs);
#else
    __atomic_fetch_add(count, outputs, __ATOMIC_RELAXED);
#endif
  }
};

struct CallLog {
  std::string operation;
  std::string kernels;
  std::shared_ptr<void> slow_outputs;
  int64_t outputs = 0;

  // A kernel that runs for each chunk of a problem is named once.
  __attribute__((noinline, cold)) void add_kernel(const char* name, std::initializer_list<int64_t> sizes) {
    std::string text = name;
    for (const int64_t& size : sizes) text += (&size == sizes.begin() ? " " : "x") + std::to_string(size);
    if (kernels.find(text) == std::string::npos) kernels += (kernels.empty() ? "" : ", ") + text;
  }
};

}  // namespace sparring
