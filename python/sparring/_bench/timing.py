"""Median times, in microseconds."""

import time
from collections.abc import Callable
from statistics import median

import torch

from sparring._bench.case import Run

_SAMPLES = 7
_SAMPLE_MICROSECONDS = 5_000


def _median_of_batches(time_batch: Callable[[int], float], most_calls: int = 1000) -> float:
    first = min(time_batch(1), time_batch(1))
    calls = max(1, min(most_calls, int(_SAMPLE_MICROSECONDS / first)))
    samples = 3 if first > 20 * _SAMPLE_MICROSECONDS else _SAMPLES
    return median(time_batch(calls) / calls for _ in range(samples))


def time_on_host(run: Run, device: torch.device, waits: bool = False) -> float:
    """On a GPU, batches are short enough that the launch queue never fills. `waits` adds the work still queued."""

    def time_batch(calls: int) -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if waits and device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6

    return _median_of_batches(time_batch, 200)


def time_graph_replays(run: Run) -> float:
    """One call is captured in a CUDA graph, and the graph is replayed back to back, with no rests."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
        run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        run()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def time_batch(calls: int) -> float:
        start.record()
        for _ in range(calls):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    return _median_of_batches(time_batch)
