// The alignments' kernels that both back ends share.
#pragma once

#include "core/align/grid_bodies.h"
#include "core/align/loss_bodies.h"
