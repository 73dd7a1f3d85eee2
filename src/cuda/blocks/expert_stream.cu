// Experts with few tokens, whose cost is their weights' bytes. Every multiprocessor reads a share of each expert, and
// there is no routing kernel: a block has a route, and goes on if that is the first of a few with one expert.
#include "cuda/blocks/stream_batches.cuh"

namespace sparring::cuda::blocks {
namespace {

// Stands for a format where the weight has x's type.
template <class Half>
struct Unquantized {
  using Element = Half;
  static constexpr int kInByte = 0;
};

constexpr int blocks_at_once(bool is_quantized) { return is_quantized ? 4 : 6; }

struct StreamedProduct {
  Gate slots;
  int routes;
  Projection projection;
  AnyMatrices in, out;
  // The first product writes the formula's value to `out`. The second reads a row for each route.
  bool is_first;
  ExpertFormula formula;
  AnyMatrices before;
  int split_bits = 0;  // of the warps that share rows, each with a part of their length
  int route_blocks = 0;

  [[nodiscard]] SPARRING_INLINE bool is_gated() const { return is_first && formula.gate != GateRows::none; }
};

// Lists the routes from this one on that share its expert, with -1 beyond them. Returns the expert, or -1 if there is
// none or an earlier route lists this one.
__device__ __forceinline__ int list_members(const StreamedProduct& job, int route, int (&members)[kStreamedMembers]) {
  const auto slots = static_cast<unsigned>(job.slots.slots);
  const auto expert_of = [&](unsigned own) { return static_cast<int>(job.slots.block_at(own / slots, own % slots)); };
  const int expert = expert_of(route);
  if (lane() < kStreamedMembers) members[lane()] = -1;
  __syncwarp();
  int earlier = 0, later = 0;
#pragma unroll 1
  for (int first = 0; first < job.routes; first += 2 * kWarp) {
    const int others[] = {expert_of(min(first + lane(), job.routes - 1)),
                          expert_of(min(first + kWarp + lane(), job.routes - 1))};
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const int other = first + n * kWarp + lane();
      const bool shares = other < job.routes && others[n] == expert;
      const unsigned from_here = __ballot_sync(kWholeWarp, shares && other >= route);
      const int place = later + __popc(from_here & ((1U << lane()) - 1));
      if (shares && other >= route && place < kStreamedMembers) members[place] = other;
      later += __popc(from_here), earlier += __popc(__ballot_sync(kWholeWarp, shares && other < route));
    }
  }
  __syncwarp();
  return earlier % kStreamedMembers == 0 ? expert : -1;
}

// A lane has two rows, which for a gate are the g and u of one unit, and two members.
template <class Element>
__device__ __forceinline__ void finish(const StreamedProduct& job, int expert, int unit, const int (&rows)[2],
                                       const int* members, const float (&sums)[4]) {
#pragma unroll 1
  for (int own = 0; own < 2; ++own) {
    const int member = members[own];
    if (member < 0) break;
    float values[] = {own == 0 ? sums[0] : sums[1], own == 0 ? sums[2] : sums[3]};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!job.is_first || rows[half] >= job.projection.weight.rows) continue;
      if (const auto bias = job.projection.bias.as<const Element>())
        values[half] += static_cast<float>(bias(0, expert, rows[half]));
      const Element rounded(values[half]);
      if (job.before) job.before.as<Element>()(0, member, rows[half]) = rounded;
      values[half] = static_cast<float>(rounded);
    }
    if (job.is_first) {
      with_gating<ScalarMath<float>>(job.formula, [&](const auto& gating) {
        values[0] = job.is_gated() ? gating.gated(values[0], values[1]).value : gating.alone(values[0]).value;
        if (!job.is_gated()) values[1] = gating.alone(values[1]).value;
      });
    }
    const auto out = job.out.as<Element>();
    if (unit < out.columns) out(0, member, unit) = Element(values[0]);
    if (!job.is_gated() && rows[1] < out.columns) out(0, member, rows[1]) = Element(values[1]);
  }
}

template <class Format, bool IsRagged>
__global__ void __launch_bounds__(kStreamWarps* kWarp, blocks_at_once(Format::kInByte > 0))
    expert_stream_kernel(const __grid_constant__ StreamedProduct job) {
  using Element = typename Format::Element;
  constexpr bool kIsQuantized = Format::kInByte > 0;
  __shared__ int all_members[kStreamWarps][kStreamedMembers];
  __shared__ float4 parts[kStreamWarps][kWarp];
  // The second product starts once the first has waited, so it may read all but the first's results at once.
  if (job.is_first || blockIdx.x + 1 == gridDim.x) await_inputs();
  const int warp = threadIdx.x / kWarp, route = blockIdx.x / job.route_blocks;
  const int expert = list_members(job, route, all_members[warp]);
  if (expert < 0) return;

  const AnyMatrices& weight = job.projection.weight;
  const int part = warp & ((1 << job.split_bits) - 1);
  const int tile = ((blockIdx.x - route * job.route_blocks) * kStreamWarps + warp) >> job.split_bits;
  const auto inner = static_cast<int>(job.out.columns);
  const int unit = tile * (job.is_gated() ? 8 : 16) + lane() / 4;
  const bool alternates = job.is_gated() && job.formula.gate == GateRows::interleaved;
  const int rows[] = {unit >= inner ? INT32_MAX
                      : alternates  ? 2 * unit
                                    : unit,
                      unit >= inner ? INT32_MAX
                      : alternates  ? 2 * unit + 1
                                    : unit + (job.is_gated() ? inner : 8)};
  StreamShare<Element> share{
      .first = part * kBatchBytes, .step = kBatchBytes << job.split_bits, .awaits_inputs = !job.is_first};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = min(rows[half], static_cast<int>(weight.rows) - 1);
    share.lines[half] =
        static_cast<const uint8_t*>(weight.data) + weight.offset(expert, row, 0) * (kIsQuantized ? 1 : 2);
    if constexpr (kIsQuantized) share.scale_rows[half] = Format::scales_of(job.projection.codes, expert, row);
  }
  if (const int member = all_members[warp][lane() / 4]; member >= 0)
    share.x = &job.in.as<const Element>()(0, job.is_first ? member / static_cast<int>(job.slots.slots) : member, 0);

  uint32_t sums[4] = {};
  if constexpr (Format::kInByte == 2 && !IsRagged) {
    add_staged_batches<Format>(sums, job.projection.codes, share);
  } else {
    add_batches<Format, IsRagged>(sums, job.projection, share);
  }
  parts[warp][lane()] = reinterpret_bits<float4>(uint4{sums[0], sums[1], sums[2], sums[3]});
  __syncthreads();
  if (part != 0) return;
  float totals[4] = {};
  for (int other = 0; other < 1 << job.split_bits; ++other) {
    const float4 more = parts[warp + other][lane()];
    totals[0] += more.x, totals[1] += more.y, totals[2] += more.z, totals[3] += more.w;
  }
  finish<Element>(job, expert, unit, rows, all_members[warp] + lane() % 4 * 2, totals);
}

void stream_product(const Call& call, const ExpertPass& pass, bool is_first, const AnyMatrices& out) {
  const Projection& projection = is_first ? pass.first : pass.second;
  const SlotGating& gating = pass.gating;
  StreamedProduct job{gating.slots,
                      static_cast<int>(out.rows),
                      projection,
                      is_first ? pass.in : gating.hidden,
                      out,
                      is_first,
                      gating.formula,
                      gating.before};
  const int64_t tiles = ceil_div(out.columns, job.is_gated() ? 8 : 16);
  const Codes& codes = projection.codes;
  const int64_t batches = ceil_div(codes ? codes.bytes.columns : 2 * projection.weight.columns, kBatchBytes);
  // Warps share rows as long as all fit on the GPU at once, or while each would have many batches.
  const int64_t room = int64_t{gpu(call).multiprocessors} * kStreamWarps * blocks_at_once(static_cast<bool>(codes));
  for (int split = 2; split <= at_most<int64_t>(kStreamWarps, batches); split *= 2) {
    if (job.routes * tiles * split <= room || batches > 4 * split) ++job.split_bits;
  }
  job.route_blocks = static_cast<int>(ceil_div(tiles << job.split_bits, kStreamWarps));
  const Grid grid = early(call, {int64_t{job.routes} * job.route_blocks, kStreamWarps * kWarp});
  if (!codes) {
    return with_half_type(out.dtype, [&]<class Element>(Element) {
      launch<expert_stream_kernel<Unquantized<Element>, false>>(call, grid, job);
    });
  }
  with_format(codes, out.dtype, [&]<class Format>(Format) {
    const bool is_whole = codes.length % 2 == 0 && (!codes.is_mxfp4() || codes.scales.column_stride == 1);
    alignment_of(codes) == 16 && is_whole ? launch<expert_stream_kernel<Format, false>>(call, grid, job)
                                          : launch<expert_stream_kernel<Format, true>>(call, grid, job);
  });
}

}  // namespace

void stream_experts(const Call& call, const ExpertPass& pass, const AnyMatrices& rows) {
  stream_product(call, pass, true, pass.gating.hidden);
  stream_product(call, pass, false, rows);
}

}  // namespace sparring::cuda::blocks
