// The parts of the CPU linear layers. See core/linear/problems.h.
#pragma once

#include "core/linear/problems.h"

namespace sparring::SPARRING_BACKEND::linear {

void multiply(const Call& call, const Linear& problem);
// For a dtype that `has_dots`, and some columns.
void multiply_by_dots(const Call& call, const Linear& problem);

}  // namespace sparring::SPARRING_BACKEND::linear
