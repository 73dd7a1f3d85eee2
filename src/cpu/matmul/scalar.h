// The products' kernel that all instruction sets share.
#pragma once

#include "core/matmul/problems.h"

namespace sparring::cpu_scalar {

// The table's `scatter`.
template <class T>
void pass_to_winners(const Call& call, Semiring semiring, const Scatter<T>& problem, const Bands& bands);

}  // namespace sparring::cpu_scalar
