"""Aligns two sequences inside a band: the best alignment by max_plus, and all of them together by the log product.

Cell (i, j) has used i letters of the first sequence and j of the second. It lies on anti-diagonal i + j, at offset
j - i. A gap moves to the next anti-diagonal and changes the offset by 1, and a pair of letters moves two on and keeps
it. A pair is taken as two half steps, through a cell of the other parity, so each anti-diagonal is one banded product.
Gradients with respect to the pair scores are the marginals.
"""

import argparse
import math
import sys
from pathlib import Path

import torch
from torch import Tensor

import sparring


def pair_scores(first: str, second: str, match: float, mismatch: float) -> Tensor:
    codes = [torch.tensor([ord(letter) for letter in text]) for text in (first, second)]
    return torch.tensor([mismatch, match], dtype=torch.float64)[(codes[0][:, None] == codes[1]).long()]


def offsets_in_band(rows: int, columns: int, band: int) -> range:
    """The values of j - i that are allowed: `band` beyond those between the first cell and the last."""
    return range(max(min(0, columns - rows) - band, -rows), min(max(0, columns - rows) + band, columns) + 1)


def align(scores: Tensor, gap: float, band: int, semiring: str) -> tuple[float, Tensor]:
    """Returns the score, and how much each pair of letters is used."""
    rows, columns = scores.shape
    allowed = offsets_in_band(rows, columns, band)
    scores = scores.detach().requires_grad_()
    offsets = torch.tensor(allowed, device=scores.device)
    diagonals = torch.arange(rows + columns, device=scores.device)[:, None]
    i, j = (diagonals - offsets) // 2, (diagonals + offsets) // 2
    is_cell = (diagonals + offsets) % 2 == 0
    has_row, has_column = (i >= 0) & (i < rows), (j >= 0) & (j < columns)

    # steps[d, o] holds the moves from offset o on anti-diagonal d: to o - 1, to o, and to o + 1.
    never = scores.new_tensor(-math.inf)
    pair = torch.where(has_row & has_column, scores[i.clamp(0, rows - 1), j.clamp(0, columns - 1)], never)
    moves = [
        torch.where(is_cell & has_row, gap, never),
        pair.where(is_cell, 0),
        torch.where(is_cell & has_column, gap, never),
    ]
    steps = torch.stack(moves, -1)

    state = torch.where(offsets == 0, 0, never)
    for step in steps:
        state = sparring.matmul(state, sparring.Banded(step, 1, 1), semiring)
    total = state[allowed.index(columns - rows)]
    return total.item(), torch.autograd.grad(total, scores)[0]


def align_directly(scores: Tensor, gap: float, band: int, semiring: str) -> float:
    """The textbook dynamic programme, cell by cell."""
    rows, columns = scores.shape
    pairs, allowed = scores.tolist(), offsets_in_band(rows, columns, band)
    table = {(0, 0): 0.0}
    for i in range(rows + 1):
        for j in range(max(0, i + allowed[0]), min(columns, i + allowed[-1]) + 1):
            ways = [table[cell] + gap for cell in [(i - 1, j), (i, j - 1)] if cell in table]
            if (i - 1, j - 1) in table:
                ways.append(table[i - 1, j - 1] + pairs[i - 1][j - 1])
            if ways:
                best = max(ways)
                table[i, j] = best + (math.log(sum(math.exp(way - best) for way in ways)) if semiring == "log" else 0)
    return table[rows, columns]


def lay_out(first: str, second: str, used: Tensor) -> list[str]:
    """Three lines: the two sequences with their gaps, and a bar between letters that match."""
    columns, i, j = [], 0, 0
    for row, column in [*used.nonzero().tolist(), (len(first), len(second))]:
        columns += [f"{letter} -" for letter in first[i:row]] + [f"- {letter}" for letter in second[j:column]]
        if row < len(first):
            columns.append(f"{first[row]}{'|' if first[row] == second[column] else ' '}{second[column]}")
        i, j = row + 1, column + 1
    return ["".join(line) for line in zip(*columns, strict=True)]


def draw(path: Path, first: str, second: str, marginals: Tensor, used: Tensor) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 6), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(marginals.numpy(), cmap="Blues", vmin=0, vmax=1)
    rows, columns = used.nonzero().T.tolist()
    axes.scatter(columns, rows, s=200 / max(used.shape), color="orangered", label="best alignment")
    if max(used.shape) <= 60:
        axes.set_xticks(range(len(second)), second)
        axes.set_yticks(range(len(first)), first)
    axes.legend(loc="upper right")
    figure.colorbar(image, label="probability that the two letters are paired", shrink=0.7)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first")
    parser.add_argument("second")
    parser.add_argument("--band", type=int, default=8, help="how far an alignment may stray (default: 8)")
    parser.add_argument("--match", type=float, default=2)
    parser.add_argument("--mismatch", type=float, default=-1)
    parser.add_argument("--gap", type=float, default=-2)
    parser.add_argument("--plot", type=Path, default=Path("alignment.png"), help="default: alignment.png")
    options = parser.parse_args()
    first, second = options.first, options.second
    if not first or not second:
        parser.error("expected two sequences of at least one letter")
    if options.band < 0 or not math.isfinite(options.match + options.mismatch + options.gap):
        parser.error("expected a band of 0 or more, and finite scores")

    scores = pair_scores(first, second, options.match, options.mismatch)
    uses = {}
    for semiring, label in [("max_plus", "Best alignment"), ("log", "Log sum of all alignments")]:
        total, uses[semiring] = align(scores, options.gap, options.band, semiring)
        direct = align_directly(scores, options.gap, options.band, semiring)
        print(f"{label}: {total:.6f} (direct dynamic programme: {direct:.6f})")
        if not math.isclose(total, direct, rel_tol=1e-9, abs_tol=1e-9):
            sys.exit("the two disagree")
    lines = lay_out(first, second, uses["max_plus"])
    for start in range(0, len(lines[0]), 80):
        print("", *(line[start : start + 80] for line in lines), sep="\n")
    try:
        draw(options.plot, first, second, uses["log"], uses["max_plus"])
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"{options.plot}: cannot draw the marginals: {error}")
    print(f"\nThe marginals are in {options.plot}")


if __name__ == "__main__":
    main()
