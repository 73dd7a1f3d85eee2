// The chains' kernels that both back ends share.
#pragma once

#include "core/chain/crf_bodies.h"
#include "core/chain/filter_bodies.h"
#include "core/chain/gradient_bodies.h"
#include "core/chain/path_bodies.h"
#include "core/chain/schedule_bodies.h"
#include "core/chain/second_walk_bodies.h"
#include "core/chain/top_paths.h"
