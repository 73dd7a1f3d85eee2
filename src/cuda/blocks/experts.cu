// Chooses the kernels of a pass through a layer of experts.
#include <optional>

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
    if (gpu(call).runs_hopper_kernels) return multiply_hopper(call, problem, Method::wide_tiles, routed);
  }
  multiply_portable(call, problem, routed);
}

void multiply_quantized(const Call& call, const QuantizedProduct& problem) {
  if constexpr (SPARRING_HOPPER) {
    if (gpu(call).runs_hopper_kernels) return multiply_quantized_hopper(call, problem);
  }
  multiply_quantized_portable(call, problem);
}

bool multiply_gated(const Call& call, const BlockProduct& problem, const Routed& routed, const SlotGating& gating) {
  if constexpr (SPARRING_HOPPER) {
    if (gpu(call).runs_hopper_kernels) return multiply_gated_hopper(call, problem, routed, gating);
  }
  return false;
}

// The two products share a routing, unless only one of them is quantized.
class TiledPass {
 public:
  TiledPass(const Call& call, const ExpertPass& pass) : call_(call), pass_(pass) {}

  void run(const AnyMatrices& rows) {
    Held<AnyMatrices> before(pass_.gating.before);
    if (!multiply_through_gate()) {
      if (!before) pass_.gating.before = before = call_.scratch(pass_.in.dtype, first_shape(), kLineElements);
      multiply(pass_.first, pass_.in, pass_.first_rows(), false);
      gate_slots(call_, pass_.gating);
    }
    if (rows)
      multiply({pass_.second.weight, {}, pass_.second.codes}, in_whole_pieces(call_, pass_.second_rows()), rows, true);
  }

 private:
  [[nodiscard]] Shape first_shape() const { return {1, pass_.choices().routes(), pass_.first.weight.rows}; }

  [[nodiscard]] BlockProduct product_of(const Projection& projection, const AnyMatrices& in,
                                        const AnyMatrices& out) const {
    return {.choices = pass_.choices(),
            .x = in,
            .weight = out_blocks(projection.weight),
            .out = out,
            .bias = out_blocks(stacked_rows(projection.bias))};
  }
  [[nodiscard]] BlockProduct first_without_result() const {
    return product_of(pass_.first, pass_.in, {Layout::row_major(first_shape()), nullptr, pass_.in.dtype});
  }

  Routed routed_for(const Projection& projection, bool is_second) {
    std::optional<ProductRouting<float>>& routing = routings_[projection.codes ? 1 : 0];
    const TileSize size = projection.codes ? quantized_tile(gpu(call_).runs_hopper_kernels) : kWideTile;
    return {&(routing ? *routing : routing.emplace(route_product<float>(call_, first_without_result(), size))),
            is_second};
  }

  bool multiply_through_gate() {
    const Projection& first = pass_.first;
    if (!first.codes) return multiply_gated(call_, first_without_result(), routed_for(first, false), pass_.gating);
    if (first.codes.is_transposed || !suits_epilogue(pass_.gating)) return false;
    multiply(first, pass_.in, {}, false);
    return true;
  }

  void multiply(const Projection& projection, const AnyMatrices& in, const AnyMatrices& out, bool is_second) {
    const Routed routed = routed_for(projection, is_second);
    projection.codes ? multiply_quantized(call_, {projection, in, out, routed, pass_.gating})
                     : multiply_routed(call_, product_of(projection, in, out), routed);
  }

  const Call& call_;
  ExpertPass pass_;
  std::optional<ProductRouting<float>> routings_[2];
};

bool can_stream(const Projection& projection) {
  return projection.codes ? !projection.codes.is_transposed : has_whole_pieces(projection.weight);
}

}  // namespace

bool pass_experts(const Call& call, const ExpertPass& given) {
  const Choices choices = given.choices();
  const ExpertProblem shape{choices.routes(), choices.groups(),
                            !given.gating.is_backward && can_stream(given.first) && can_stream(given.second),
                            given.first.codes || given.second.codes};
  const ExpertMethod method = choose_expert_method(shape);
  if (!is_half(given.in.dtype) || method == ExpertMethod::two_layers) return false;
  ExpertPass pass = given;
  const Held<AnyMatrices> in = for_gathering(call, given.in);
  pass.in = in;
  const auto rows =
      pass.out ? call.scratch(in.dtype, {1, choices.routes(), in.columns}, kLineElements) : Held<AnyMatrices>();
  call.note(method == ExpertMethod::stream ? "streamed experts" : "grouped routes");
  method == ExpertMethod::stream ? stream_experts(call, pass, rows) : TiledPass(call, pass).run(rows);
  if (rows) add_slots(call, pass, rows);
  return true;
}

}  // namespace sparring::cuda::blocks
