"""Finds all shortest paths of a directed graph with one closure, and prints the one from FROM to TO."""

import argparse
import difflib
import math
import re
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

import sparring
from edge_list import Edge, clean_name, read_edges


def weight_matrix(edges: list[Edge], nodes: dict[str, int]) -> Tensor:
    """inf where there is no edge, and the lightest where there are several."""
    weights = torch.tensor([edge.weight for edge in edges], dtype=torch.float64)
    matrix = torch.full((len(nodes), len(nodes)), math.inf, dtype=torch.float64)
    places = torch.tensor([nodes[edge.source] * len(nodes) + nodes[edge.target] for edge in edges])
    matrix.view(-1).scatter_reduce_(0, places, weights, "amin")
    return matrix


def all_pairs(weights: Tensor, edges: list[Edge]) -> tuple[Tensor, Tensor]:
    """float32 is twice as fast, and exact for whole numbers while no shortest path comes near 2^24."""
    if all(edge.weight % 1 == 0 and 0 <= edge.weight < 2**24 for edge in edges):
        distances, before = sparring.closure(weights.float(), "min_plus", return_predecessors=True)
        if distances.nan_to_num(posinf=0).max() < 2**24:
            return distances, before
    return sparring.closure(weights, "min_plus", return_predecessors=True)


def route(before: Tensor, source: int, target: int) -> list[int]:
    path = [target]
    while path[-1] != source:
        path.append(int(before[source, path[-1]]))
    return path[::-1]


def find_node(name: str, nodes: dict[str, int]) -> int:
    if clean_name(name) not in nodes:
        similar = difflib.get_close_matches(name, nodes) or [node for node in nodes if node.lower() == name.lower()]
        raise ValueError(f"no node is named {name!r}" + (f"; the nearest are {', '.join(similar)}" if similar else ""))
    return nodes[clean_name(name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("edges", type=Path, metavar="EDGES.csv", help="rows of source, target, weight")
    parser.add_argument("source", metavar="FROM")
    parser.add_argument("target", metavar="TO")
    parser.add_argument(
        "--columns",
        type=lambda text: text.split(","),
        metavar="SOURCE,TARGET,WEIGHT",
        help="their names in the header or, in a file that has none, their numbers from 1",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if Sparring can use one")
    options = parser.parse_args()
    device = options.device or ("cuda" if sparring.cuda_is_available() else "cpu")
    try:
        edges = read_edges(options.edges, options.columns)
        names = sorted({name for edge in edges for name in edge[:2]})
        nodes = {name: index for index, name in enumerate(names)}
        source, target = find_node(options.source, nodes), find_node(options.target, nodes)
    except OSError as error:
        sys.exit(f"{options.edges}: {error.strerror}")
    except ValueError as error:
        sys.exit(f"{options.edges}: {error}")
    weights = weight_matrix(edges, nodes)

    started = time.perf_counter()
    negative_cycle = f"{options.edges}: the graph has no shortest paths, because it has a cycle of negative weight"
    try:
        distances, before = all_pairs(weights.to(device), edges)
    except (ValueError, RuntimeError) as error:
        node = re.search(r"through node (\d+)", str(error))
        sys.exit(f"{negative_cycle} through {names[int(node[1])]}" if node else f"{options.edges}: {error}")
    if distances[source, target].isnan():
        sys.exit(negative_cycle)
    seconds = time.perf_counter() - started
    print(f"All pairs of {len(nodes):,} nodes and {len(edges):,} edges in {seconds:.2f} s on {device}", file=sys.stderr)

    if distances[source, target] == math.inf:
        print(f"There is no route from {names[source]} to {names[target]}.")
        return
    path = route(before, source, target)
    print(f"{' -> '.join(names[node] for node in path)}: {distances[source, target].item():.12g}")
    for start, end in pairwise(path):
        print(f"  {names[start]} -> {names[end]}: {weights[start, end].item():.12g}")


if __name__ == "__main__":
    main()
