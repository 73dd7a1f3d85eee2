// The layer of experts: checks, empty shapes, and its passes and gradients made of the back ends' kernels.
#include "sparring/experts.h"

#include "core/blocks/shared.h"

namespace sparring {
namespace {

using namespace block_layers;

// Rows of scratch memory start on a GPU's cache lines.
constexpr int64_t kAlignedRow = 64;

const BlockKernels& kernels(const Call& call) { return call.kernels<BlockKernels>(); }

void check_formula(const ExpertFormula& formula) {
  if (formula.activation <= Activation::none || formula.activation > Activation::relu2)
    reject("activation", "relu, gelu, silu, gelu_tanh or relu2", std::to_string(static_cast<int>(formula.activation)));
  if (formula.gate < GateRows::first || formula.gate > GateRows::none)
    reject("gate", "a member of GateRows", std::to_string(static_cast<int>(formula.gate)));
  if (!(formula.limit >= 0)) reject("limit", "0 or more", describe(formula.limit));
  if (!std::isfinite(formula.alpha)) reject("alpha", "a finite number", describe(formula.alpha));
  if (!std::isfinite(formula.offset)) reject("offset", "a finite number", describe(formula.offset));
}

// The arguments that both directions share.
struct CheckedExperts {
  CheckedExperts(const View& x_view, const ExpertLayer& given)
      : arguments{x_view.device}, dtype(x_view.dtype), formula(given.formula) {
    check_formula(formula);
    x = arguments.array("x", x_view, {{"tokens"}, {"hidden"}}, kFloats);
    const Axis tokens{"tokens", x.rows}, hidden{"hidden", x.columns};
    const int64_t inner = inner_of(given);
    down = projection({"down", "down_bias", "down_scale"}, given.down, {"experts"}, hidden, {"inner", inner});
    const int64_t count = down.weight.batch;
    if (std::max({count, x.columns, 2 * inner}) > kMostGrouped) reject("up", "sizes up to 2^29", "a larger one");
    up = projection({"up", "up_bias", "up_scale"}, given.up, {"experts", count},
                    formula.gate == GateRows::none ? Axis{"inner", inner} : Axis{"2 * inner", 2 * inner}, hidden);
    const AnyMatrices index = arguments.array("index", given.index, {tokens, {"slots"}}, {DType::int32, DType::int64});
    if (index.columns > kMostRoutes) reject("index", "up to 2^22 slots", std::to_string(index.columns));
    slots = {
        index,
        arguments.array("weights", given.weights, {tokens, {"slots", index.columns}}, {dtype, compute_dtype(dtype)}),
        index.columns, count};
    if (arguments.device.kind == Device::Kind::cpu) check_range("index", slots, "an expert", "token");
  }

  [[nodiscard]] int64_t routes() const { return x.rows * slots.slots; }

  [[nodiscard]] AnyMatrices pre_activations(const std::optional<View>& view, Use use) const {
    const AnyMatrices given = arguments.array(
        "pre_activation", view, {{"tokens", x.rows}, {"slots", slots.slots}, {"rows", up.weight.rows}}, {dtype}, use);
    if (view) check_row_major("pre_activation", *view);
    return {Layout::row_major({1, routes(), given.columns}), given.data, dtype};
  }

  void describe_problem(const Call& call) const {
    call.describe_problem("", dtype, {x.rows, x.columns, down.weight.columns, slots.blocks, slots.slots});
  }

  // Calls run(first token, tokens) on runs whose scratch memory is bounded.
  template <class Run>
  void in_chunks(const Run& run) const {
    // Each run reads all the weights, and ends each expert with a tile that is not full.
    const int64_t budget = std::clamp(bytes_of(up) + bytes_of(down), int64_t{1} << 30, int64_t{1} << 32);
    const int64_t per_route = size_of(dtype) * (x.columns + up.weight.rows + down.weight.columns + 4 * kAlignedRow);
    const int64_t most =
        at_least<int64_t>(at_most(budget / per_route, kMostRoutes) / at_least<int64_t>(slots.slots, 1), 1);
    const int64_t length = ceil_div(x.rows, at_least<int64_t>(ceil_div(x.rows, most), 1));
    for (int64_t first = 0; first < x.rows; first += length) run(first, at_most(length, x.rows - first));
  }

  Arguments arguments;
  DType dtype;
  ExpertFormula formula;
  AnyMatrices x;
  Projection up, down;
  Gate slots;

 private:
  static int64_t bytes_of(const Projection& own) {
    return own.codes ? own.codes.bytes.count() : own.weight.count() * size_of(own.weight.dtype);
  }

  [[nodiscard]] Projection projection(std::array<const char*, 3> names, const ExpertProjection& given, Axis experts,
                                      Axis rows, Axis columns) const {
    const bool is_mxfp4 = given.weight.dtype == DType::uint8;
    const Axis stored = is_mxfp4 ? Axis{"pairs of columns", ceil_div(columns.size, 2)} : columns;
    AnyMatrices weight =
        arguments.array(names[0], given.weight, {experts, rows, stored}, {dtype, DType::float8_e4m3fn, DType::uint8});
    if (const bool is_quantized = weight.dtype != dtype; is_quantized != given.scale.has_value())
      reject(
          names[2],
          is_quantized ? "scales for a float8 or mxfp4 weight" : "nothing, as the weight is neither float8 nor mxfp4",
          is_quantized ? "nothing" : "an array");
    experts.size = weight.batch;
    const AnyMatrices bias = arguments.array(names[1], given.bias, {experts, rows}, {dtype});
    if (!given.scale) return {weight, bias};
    const AnyMatrices scales =
        is_mxfp4 ? arguments.array(names[2], given.scale,
                                   {experts, rows, {"blocks of 32 columns", ceil_div(columns.size, kMxfp4Block)}},
                                   {DType::uint8})
                 : arguments.array(names[2], given.scale,
                                   {experts,
                                    {"blocks of 128 rows", ceil_div(rows.size, kFloat8Block)},
                                    {"blocks of 128 columns", ceil_div(columns.size, kFloat8Block)}},
                                   {DType::float32, DType::bfloat16});
    const Codes codes =
        is_mxfp4 || weight.runs_along_rows()
            ? Codes{weight.as<const uint8_t>(), scales, static_cast<int>(columns.size)}
            : Codes{weight.transposed().as<const uint8_t>(), scales.transposed(), static_cast<int>(rows.size), true};
    weight.columns = columns.size;
    return {weight, bias, weight.count() > 0 ? codes : Codes{}};
  }

  // Two columns of mxfp4 share a byte, so there only `up` says whether their number is odd.
  static int64_t inner_of(const ExpertLayer& given) {
    const View &up = given.up.weight, &down = given.down.weight;
    const int64_t stored = down.rank == 3 ? down.sizes[2] : 0;
    if (down.dtype != DType::uint8) return stored;
    return up.rank == 3 ? up.sizes[1] / (given.formula.gate == GateRows::none ? 1 : 2) : 2 * stored;
  }
};

// Unlike the back ends' own, this also takes empty arrays.
void run_pass(const Call& call, ExpertPass pass) {
  SlotGating& gating = pass.gating;
  const Choices spread = pass.choices();
  const bool is_empty = spread.routes() == 0 || pass.first.weight.count() == 0;
  if (!is_empty && kernels(call).pass_experts != nullptr && kernels(call).pass_experts(call, pass)) return;
  Held<AnyMatrices> before(gating.before);
  if (!before)
    gating.before = before = call.scratch(pass.in.dtype, {1, spread.routes(), pass.first.weight.rows}, kAlignedRow);
  multiply(call, {.choices = spread,
                  .x = pass.in,
                  .weight = out_blocks(pass.first.weight),
                  .out = pass.first_rows(),
                  .bias = out_blocks(stacked_rows(pass.first.bias)),
                  .codes = pass.first.codes});
  if (spread.routes() > 0) kernels(call).gate_slots(call, gating);
  if (!pass.out) return;
  multiply(call, {.choices = {spread.examples, gating.is_backward ? spread.out : gating.slots, {}},
                  .x = pass.second_rows(),
                  .weight = in_blocks(pass.second.weight),
                  .out = pass.out,
                  .bias = in_blocks(stacked_rows(pass.second.bias)),
                  .bias_is_inside = true,
                  .codes = pass.second.codes});
}

AnyMatrices rows_of(const AnyMatrices& all, int64_t first, int64_t count) {
  return all.block(0, first, 0, count, all.columns);
}

}  // namespace

void experts(const Context& context, const View& x, const ExpertLayer& given, const View& out_view,
             const std::optional<View>& pre_activation) {
  const CheckedExperts layer(x, given);
  const AnyMatrices out = layer.arguments.output("out", out_view, layer.x.shape(), {layer.dtype});
  const AnyMatrices before = layer.pre_activations(pre_activation, Use::write);
  if (layer.x.rows == 0) return;
  for (const AnyMatrices& result : {out, before}) check_apart("out", result, layer.x, "x's");
  const Call call(context, x.device, "experts");
  layer.describe_problem(call);
  const Projection &up = layer.up, &down = layer.down;
  const int64_t slots = layer.slots.slots;
  layer.in_chunks([&](int64_t first, int64_t tokens) {
    const auto hidden = call.scratch(layer.dtype, {1, tokens * slots, down.weight.columns}, kAlignedRow);
    const SlotGating gating{layer.formula, layer.slots.of(first, tokens),
                            rows_of(before, first * slots, tokens * slots), hidden};
    run_pass(call, {rows_of(layer.x, first, tokens), rows_of(out, first, tokens), up, down, gating});
  });
}

void experts_backward(const Context& context, const View& x, const ExpertLayer& given, const View& pre_activation,
                      const View& grad_out, const ExpertGradients& gradients) {
  const CheckedExperts layer(x, given);
  const auto& [arguments, dtype] = std::tie(layer.arguments, layer.dtype);
  const int64_t tokens = layer.x.rows, slots = layer.slots.slots, inner = layer.down.weight.columns;
  const auto like = [&](const char* name, const std::optional<View>& view, const AnyMatrices& weight) {
    if (view && weight.dtype != layer.dtype)
      reject(name, "nothing for a quantized weight, which is frozen", "an array");
    return layer.arguments.output(name, view, weight.shape(), {layer.dtype});
  };
  const AnyMatrices before = layer.pre_activations(pre_activation, Use::read);
  const AnyMatrices grad = arguments.input("grad_out", grad_out, layer.x.shape(), {dtype});
  const AnyMatrices to_x = arguments.output("gradients.x", gradients.x, layer.x.shape(), {dtype});
  const AnyMatrices to_up = like("gradients.up", gradients.up, layer.up.weight);
  const AnyMatrices to_down = like("gradients.down", gradients.down, layer.down.weight);
  const AnyMatrices to_weights =
      arguments.output("gradients.weights", gradients.weights, {1, tokens, slots}, {dtype, compute_dtype(dtype)});
  const AnyMatrices to_up_bias =
      arguments.output("gradients.up_bias", gradients.up_bias, {1, layer.slots.blocks, before.columns}, {dtype});
  const AnyMatrices to_down_bias =
      arguments.output("gradients.down_bias", gradients.down_bias, {1, layer.slots.blocks, grad.columns}, {dtype});

  const Call call(context, x.device, "experts_backward");
  layer.describe_problem(call);
  const Held<AnyMatrices> to_before = call.scratch(dtype, before.shape(), kAlignedRow);
  const Held<AnyMatrices> hidden =
      to_down ? call.scratch(dtype, {1, layer.routes(), inner}, kAlignedRow) : Held<AnyMatrices>();
  const Projection &up = layer.up, &down = layer.down;
  layer.in_chunks([&](int64_t first, int64_t count) {
    const auto of_slots = [&](const AnyMatrices& all) { return rows_of(all, first * slots, count * slots); };
    const auto to_hidden = call.scratch(layer.dtype, {1, count * slots, inner}, kAlignedRow);
    const SlotGating gating{layer.formula,
                            layer.slots.of(first, count),
                            of_slots(before),
                            of_slots(hidden),
                            true,
                            to_hidden,
                            of_slots(to_before),
                            rows_of(to_weights, first, count),
                            down.bias,
                            rows_of(grad, first, count)};
    run_pass(call, {gating.grad, rows_of(to_x, first, count), down.transposed(), up.transposed(), gating});
  });
  const Gate unweighted{layer.slots.index, {}, slots, layer.slots.blocks};
  std::shared_ptr<void> sorted;
  outer(call, {tokens, {}, unweighted}, to_before, layer.x, out_blocks(to_up), &sorted);
  outer(call, {tokens, unweighted, {}}, grad, hidden, in_blocks(to_down), &sorted);
  sum_rows(call, {tokens, {}, unweighted}, to_before, out_blocks(stacked_rows(to_up_bias)), &sorted);
  sum_rows(call, {tokens, layer.slots, {}}, grad, in_blocks(stacked_rows(to_down_bias)), &sorted);
}

}  // namespace sparring
