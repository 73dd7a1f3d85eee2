// Chooses the CPU instruction set, and loads the CUDA library on first use.
#include "core/base/backend.h"

#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/base/cpu_extensions.h"

namespace sparring {

// Each is null in a build without that instruction set.
namespace cpu_baseline {
__attribute__((weak)) const Backend& backend();
}
namespace cpu_avx2 {
__attribute__((weak)) const Backend& backend();
}
namespace cpu_avx512 {
__attribute__((weak)) const Backend& backend();
}

namespace {

struct InstructionSet {
  const char* name;
  const Backend& (*backend)();
  CpuExtension extension = CpuExtension::none;
};

#ifdef __x86_64__
// Linux lets a process use AMX's tiles once it has asked for them.
bool can_use_amx() {
  constexpr unsigned kBf16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a = 0, b = 0, c = 0, features = 0;
  return __get_cpuid_count(7, 0, &a, &b, &c, &features) != 0 && (features & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<InstructionSet> processors_instruction_sets() {
  std::vector<InstructionSet> sets{{"baseline", cpu_baseline::backend}};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("f16c")) return sets;
  sets.push_back({"avx2", cpu_avx2::backend});
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512vl") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512bw")) {
    return sets;
  }
  sets.push_back({"avx512", cpu_avx512::backend});
  if (!__builtin_cpu_supports("avx512vnni")) return sets;
  sets.push_back({"avx512_vnni", cpu_avx512::backend, CpuExtension::vnni});
  if (!__builtin_cpu_supports("avx512bf16")) return sets;
  sets.push_back({"avx512_bf16", cpu_avx512::backend, CpuExtension::bf16});
  if (can_use_amx()) sets.push_back({"amx", cpu_avx512::backend, CpuExtension::amx});
#endif
  return sets;
}

std::vector<InstructionSet> runnable_instruction_sets() {
  auto sets = processors_instruction_sets();
  std::erase_if(sets, [](const InstructionSet& set) { return set.backend == nullptr; });
  if (sets.empty()) {
    throw std::runtime_error(
        "sparring: this build holds only instruction sets that this processor lacks. Rebuild it here, or with "
        "SPARRING_CPU_ISAS=all");
  }
  return sets;
}

const InstructionSet& chosen_instruction_set() {
  static const InstructionSet chosen = [] {
    const auto sets = runnable_instruction_sets();
    const char* forced = std::getenv("SPARRING_CPU_ISA");
    if (forced == nullptr || *forced == '\0') return sets.back();
    const auto found =
        std::find_if(sets.begin(), sets.end(), [&](auto set) { return std::string(set.name) == forced; });
    if (found == sets.end()) {
      throw std::invalid_argument("SPARRING_CPU_ISA: expected one that this processor runs (" + available_cpu_isas() +
                                  ") and this build holds, got '" + forced + "'");
    }
    return *found;
  }();
  return chosen;
}

// The CUDA kernels are a library of their own, beside this one, so that Sparring loads where CUDA is not installed.
const Backend& load_cuda_backend() {
  if (cuda_architectures().empty()) {
    throw std::runtime_error("sparring: got CUDA data, but this build is CPU-only, because " + why_cpu_only() +
                             ". Rebuild with nvcc on PATH and SPARRING_CUDA=ON, as in: SPARRING_CUDA=ON pip install "
                             "--force-reinstall --no-deps .");
  }
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load_cuda_backend), &self);
  const std::string own_path = self.dli_fname;
  const std::string path = own_path.substr(0, own_path.rfind('/') + 1) + "libsparring_cuda.so";
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "sparring_cuda_backend") : nullptr;
  if (entry == nullptr) throw std::runtime_error(std::string("sparring: cannot load the CUDA kernels: ") + dlerror());
  const Backend* backend = reinterpret_cast<const Backend* (*)(const char*, const char*)>(entry)(
      SPARRING_VERSION, SPARRING_CUDA_ARCHITECTURES);
  if (backend == nullptr) throw std::runtime_error("sparring: " + path + " is not of version " SPARRING_VERSION);
  return *backend;
}

}  // namespace

const Backend& backend_for(Device device) {
  if (device.kind == Device::Kind::cpu) return chosen_instruction_set().backend();
  static const Backend& cuda = load_cuda_backend();
  return cuda;
}

CpuExtension cpu_extension() { return chosen_instruction_set().extension; }

std::string version() { return SPARRING_VERSION; }

std::string cpu_isa() { return chosen_instruction_set().name; }

std::string available_cpu_isas() {
  std::string names;
  for (const InstructionSet& set : runnable_instruction_sets())
    names += (names.empty() ? "" : " ") + std::string(set.name);
  return names;
}

std::string cuda_architectures() { return SPARRING_CUDA_ARCHITECTURES; }

std::string why_cpu_only() { return std::string{SPARRING_WHY_CPU_ONLY}; }

std::string cuda_path(int device_index) { return backend_for(Device::cuda(device_index)).path(device_index); }

}  // namespace sparring
