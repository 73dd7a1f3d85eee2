// What the chosen CPU instruction set has beyond AVX-512. Each of these includes the ones before it.
#pragma once

namespace sparring {

enum class CpuExtension { none, vnni, bf16, amx };

CpuExtension cpu_extension();

}  // namespace sparring
