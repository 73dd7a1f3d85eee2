// The parts of the CUDA chains.
#pragma once

#include "core/chain/problems.h"
#include "core/math/sums.h"
#include "cuda/chain/plan.h"
#include "cuda/reduce/teams.cuh"

namespace sparring::cuda::chain {

using namespace chains;

template <class T>
void walk_in_warps(const Call& call, const Walks<T>& walks, const Plan& plan);
void walk_gradients(const Call& call, const GradientWalks<float>& problem, const Plan& plan);
template <class T>
void walk_factored(const Call& call, const Walks<T>& walks, const Problem& problem, const Plan& plan);
template <class T>
void walk_terms(const Call& call, const Walks<T>& walks, const Problem& problem, const Plan& plan);
template <class T>
void walk_grid(const Call& call, const Walks<T>& walks);
template <class T>
void walk_bundles(const Call& call, const Walks<T>& walks, int blocks);
template <class T>
void walk_large_graph(const Call& call, const Walks<T>& walks);
void sum_bundles(const Call& call, const EdgeSums<float>& problem);
template <class T>
void sum_edges(const Call& call, const EdgeSums<T>& problem);
template <class T>
void follow(const Call& call, const Paths<T>& given);

// Whether each iteration over some steps is live. Group adjacent lanes read that many at once, well before they need
// them.
template <int Group>
class LiveIterations {
 public:
  __device__ __forceinline__ LiveIterations(const Matrices<const uint8_t>& mask, int64_t sequence, Interval steps,
                                            bool reversed)
      : stride_(reversed ? -mask.column_stride : mask.column_stride),
        next_(mask ? &mask(0, sequence, reversed ? steps.end - 1 : steps.begin) + lane() % Group * stride_ : nullptr),
        left_(steps.size() - lane() % Group) {
    read();
  }

  // For each iteration in order. The whole warp must ask.
  __device__ __forceinline__ bool next(unsigned iteration) {
    if (iteration % Group == 0) {
      bits_ = __ballot_sync(kWholeWarp, later_ != 0) >> (lane() & -Group);
      read();
    }
    const bool is_live = (bits_ & 1) != 0;
    bits_ >>= 1;
    return is_live;
  }

 private:
  __device__ __forceinline__ void read() {
    later_ = left_ <= 0 ? 0 : next_ != nullptr ? *next_ : 1;
    left_ -= Group;
    if (next_ != nullptr) next_ += Group * stride_;
  }

  const int64_t stride_;
  const uint8_t* next_;
  int64_t left_;
  unsigned later_ = 0, bits_ = 0;
};

}  // namespace sparring::cuda::chain
