// How the results of a batch become one number.
#pragma once

namespace sparring {

// A mean is over the sequences. A token mean, which only a CRF has, is over their live steps.
enum class Reduction { none, sum, mean, token_mean };

}  // namespace sparring
