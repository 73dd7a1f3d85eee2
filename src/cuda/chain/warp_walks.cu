// Up to 32 states: a group of lanes has a walk, and a block is one warp.
#include "cuda/chain/factored_column.cuh"
#include "cuda/chain/warp_exchange.cuh"

namespace sparring::cuda::chain {

template <class T>
void walk_in_warps(const Call& call, const Walks<T>& walks, const Plan& plan) {
  call.note("walks in warps");
  with_kernel_shape<Method::warp, T>(walks.kind, plan, [&]<class Value, int Terms, int Rows>() {
    using Exchange = WarpExchange<Value, Terms, Rows>;
    const Grid grid{ceil_div(walks.count(Rows) * Exchange::kGroup, kWarp), kWarp, sizeof(typename Exchange::Shared)};
    launch<resident_kernel<FactoredColumn<Value, Terms>, Exchange>>(
        call, walks.scores.is_needed != nullptr ? early(call, grid) : grid, walks, typename Exchange::Seating{});
  });
}

template void walk_in_warps(const Call&, const Walks<float>&, const Plan&);
template void walk_in_warps(const Call&, const Walks<double>&, const Plan&);

}  // namespace sparring::cuda::chain
