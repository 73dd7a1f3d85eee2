"""Finds all shortest paths in a random graph, with the rows of the distance matrix split across ranks.

    torchrun --standalone --nproc-per-node 2 examples/sharded_closure.py --nodes 2000

Each round squares the matrix in the min_plus semiring. A rank computes its own rows, from a gathered copy of them all.
"""

import argparse
import time

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import sparring


def random_graph(nodes: int) -> Tensor:
    """Four edges from each node, with whole lengths, so that sums are exact in any order."""
    generator = torch.Generator().manual_seed(0)
    targets, lengths = (torch.randint(1, most, (nodes, 4), generator=generator) for most in (nodes, 100))
    return torch.full((nodes, nodes), torch.inf).scatter_(1, targets, lengths.float()).fill_diagonal_(0)


def closure(distances: Tensor) -> Tensor:
    """Takes a plain tensor, or a DTensor."""
    for _ in range(len(distances).bit_length()):
        earlier, distances = distances, sparring.matmul(distances, distances, "min_plus")
        if torch.equal(earlier, distances):
            break
    return distances


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=2000)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs a GPU for each rank")
    parser.add_argument("--check", action="store_true", help="compare with one process")
    options = parser.parse_args()
    if options.nodes < 2 or not distributed.is_torchelastic_launched():
        parser.error("expected to be started by torchrun, with --nodes of 2 or more")

    distributed.init_process_group("gloo" if options.device == "cpu" else "nccl")
    mesh = init_device_mesh(options.device, (distributed.get_world_size(),))
    graph = random_graph(options.nodes).to(options.device)
    started = time.perf_counter()
    sharded = closure(distribute_tensor(graph, mesh, [Shard(0)]))
    distances = sharded.full_tensor()  # type: ignore[attr-defined]
    if distributed.get_rank() == 0:
        found = distances[distances.isfinite()]
        print(f"{len(found):,} routes, the longest {found.max():.0f}, in {time.perf_counter() - started:.1f} s")
        if options.check:
            torch.testing.assert_close(distances, closure(graph), rtol=0, atol=0)
            print(f"{mesh.size()} ranks agree with one process")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
