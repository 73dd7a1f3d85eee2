// Chooses the kernels of a pass through a layer of experts.
#include "cuda/blocks/kernels.cuh"

namespace sparring::cuda::blocks {
namespace {

constexpr int64_t kLineElements = 64;

// Each tile of the first product gathers its tokens again, and rows that straddle cache lines cost more than a copy.
Held<AnyMatrices> for_gathering(const Call& call, const AnyMatrices& in) {
  constexpr int64_t kManyTokens = 1024;
  const bool copy_pays = in.rows >= kManyTokens && in.row_stride % kLineElements != 0;
  return copy_pays ? padded_copy(call, in) : in_whole_pieces(call, in);
}

void multiply_routed(const Call& call, const BlockProduct& problem, const Routed& routed) {
  if constexpr (SPARRING_HOPPER) {
    if (gpu(call).runs_hopper_kernels) {
      return problem.weight_scales ? multiply_float8_hopper(call, problem, routed)
                                   : multiply_hopper(call, problem, Method::wide_tiles, routed);
    }
  }
  problem.weight_scales ? multiply_float8_portable(call, problem, routed) : multiply_portable(call, problem, routed);
}

bool multiply_gated(const Call& call, const BlockProduct& problem, const Routed& routed, const SlotGating& gating) {
  if constexpr (SPARRING_HOPPER) {
    if (gpu(call).runs_hopper_kernels) return multiply_gated_hopper(call, problem, routed, gating);
  }
  return false;
}

void multiply_in_tiles(const Call& call, ExpertPass pass, const AnyMatrices& rows) {
  if constexpr (SPARRING_HOPPER) {
    if (gpu(call).runs_hopper_kernels && multiply_float8_experts(call, pass, rows)) return;
  }
  const Choices choices = pass.choices();
  const auto product_of = [&](const Projection& projection, const AnyMatrices& in, const AnyMatrices& out) {
    return BlockProduct{.choices = choices,
                        .x = in,
                        .weight = out_blocks(projection.weight),
                        .out = out,
                        .weight_scales = projection.scales};
  };
  BlockProduct first = product_of(
      pass.first, pass.in, {Layout::row_major({1, choices.routes(), pass.first.weight.rows}), nullptr, pass.in.dtype});
  first.bias = out_blocks(stacked_rows(pass.first.bias));
  const ProductRouting<float> routing = route_product<float>(call, first, kWideTile);
  if (!multiply_gated(call, first, {&routing}, pass.gating)) {
    Held<AnyMatrices> before(pass.gating.before);
    if (!before) pass.gating.before = before = call.scratch(pass.in.dtype, first.out.shape(), kLineElements);
    first.out = pass.first_rows();
    multiply_routed(call, first, {&routing});
    gate_slots(call, pass.gating);
  }
  if (rows)
    multiply_routed(call, product_of(pass.second, in_whole_pieces(call, pass.second_rows()), rows), {&routing, true});
}

}  // namespace

bool pass_experts(const Call& call, const ExpertPass& given) {
  const Choices choices = given.choices();
  const ExpertProblem shape{
      choices.routes(), choices.groups(),
      !given.gating.is_backward && has_whole_pieces(given.first.weight) && has_whole_pieces(given.second.weight),
      given.first.scales || given.second.scales};
  const ExpertMethod method = choose_expert_method(shape);
  if (!is_half(given.in.dtype) || method == ExpertMethod::two_layers) return false;
  ExpertPass pass = given;
  const Held<AnyMatrices> in = for_gathering(call, given.in);
  pass.in = in;
  const auto rows =
      pass.out ? call.scratch(in.dtype, {1, choices.routes(), in.columns}, kLineElements) : Held<AnyMatrices>();
  call.note(method == ExpertMethod::stream ? "streamed experts" : "grouped routes");
  method == ExpertMethod::stream ? stream_experts(call, pass, rows) : multiply_in_tiles(call, pass, rows);
  if (rows) add_slots(call, pass, rows);
  return true;
}

}  // namespace sparring::cuda::blocks
