// What a back end does for alignments.
#pragma once

#include "core/align/cells.h"
#include "core/align/walks.h"
#include "core/base/functors.h"

namespace sparring {
namespace align {

// The functors, which functors.h includes.
struct MarkBadItems;
struct SumGaps;
struct DrawPaths;
struct TraceRuns;
struct ScorePaths;
struct CountCells;
struct FindOffsets;
struct ReadTargets;
struct SortLabels;
struct ReduceLosses;
struct ScoreFrames;
struct OffsetFrames;
struct SumFrameOffsets;
struct PairLengths;
struct FinishPairs;
struct TracePaths;
struct WeighItems;
struct FindRanges;
struct PlaceRanges;
struct ListCells;
struct WriteTokenSlopes;
template <class T>
struct WalkSmallGrids;
template <class T>
struct FlowThroughSmallGrids;
template <class T>
struct CopyPoints;
template <class T>
struct CountCleanSteps;
template <class T>
struct FindReaches;
template <class T>
struct UndoCosine;
template <class T, int Width>
struct PointGradient;
template <class T>
struct NormaliseFrames;
template <class T>
struct CtcGradient;
template <class T>
struct TransducerMoves;
template <class T>
struct TransducerGradient;
template <class T>
struct WalkHops;
template <class T>
struct FindSlopes;
template <class T>
struct ScoreTdtClasses;
template <class T>
struct ScoreTdtDurations;
template <class T>
struct TdtGradient;
template <class T>
struct ScoreCells;
template <class T>
struct SoftmaxCells;
template <class T>
struct AddRows;
template <class T>
struct FinishGradient;

template <class... T>
using RunnersFor =
    Runners<MarkBadItems, SumGaps, DrawPaths, TraceRuns, ScorePaths, CountCells, FindOffsets, ReadTargets, SortLabels,
            ReduceLosses, ScoreFrames, OffsetFrames, SumFrameOffsets, PairLengths, FinishPairs, TracePaths,
            NormaliseFrames<T>..., CtcGradient<T>..., TransducerMoves<T>..., TransducerGradient<T>...,
            WalkSmallGrids<T>..., FlowThroughSmallGrids<T>..., CopyPoints<T>..., CountCleanSteps<T>...,
            FindReaches<T>..., UndoCosine<T>..., PointGradient<T, 1>..., PointGradient<T, 8>..., WeighItems, FindRanges,
            PlaceRanges, ListCells, WriteTokenSlopes, WalkHops<T>..., FindSlopes<T>..., ScoreTdtClasses<T>...,
            ScoreTdtDurations<T>..., TdtGradient<T>..., ScoreCells<T>..., SoftmaxCells<T>..., AddRows<T>...,
            FinishGradient<T>...>;
using AlignRunners = RunnersFor<float, double>;

}  // namespace align

// No problem is without items.
struct AlignKernels {
  // If the walk has `doubts`, this also takes its `second()`.
  void (*walk)(const Call&, const align::Wavefront&);
  void (*flow)(const Call&, const align::Flow&);
  // How many pairs or pieces would keep the device busy, or 0 if a wavefront suits these pairs better.
  int64_t (*warping_items)(const Call&, const align::Warping&);
  void (*warp)(const Call&, const align::Warping&);
  // These three are null, or return false, where the functor itself should run.
  bool (*walk_small_sums)(const Call&, const align::Wavefront&);
  bool (*flow_small_sums)(const Call&, const align::Flow&);
  bool (*walk_usual_hops)(const Call&, const align::WalkHops<float>&);
  // For a joiner with this weight, whose chunks hold so many bytes for each cell.
  align::Chunking (*chunking)(const Call&, int64_t cell_bytes, Shape weight);
  void (*join)(const Call&, const align::Joining&);
  void (*spread)(const Call&, const align::Spreading&);
  // Null on a device without tensor cores.
  void (*multiply_cells)(const Call&, const align::CellProduct&);
  align::AlignRunners run;
};

}  // namespace sparring
