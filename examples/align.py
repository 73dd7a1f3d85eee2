"""Aligns two sequences: the best alignment, and the probability of each pair of letters over all alignments.

Cell (i, j) of the grid has used i letters of the first sequence and j of the second. A diagonal move pairs two letters,
and the other moves are gaps, so the gradient for the diagonal moves says how much each pair is used. With --local it is
Smith-Waterman's alignment of the parts that fit best.
"""

import argparse
import io
import math
import os
import sys
from pathlib import Path

import torch
from Bio import SeqIO
from torch import Tensor

import sparring
from text_files import read_text


def read_sequence(argument: str) -> str:
    """The one record of a FASTA file, in upper case, or else the letters themselves."""
    if not os.path.isfile(argument) and "." not in argument and os.sep not in argument:
        return argument
    try:
        text = io.StringIO(read_text(Path(argument)).lstrip(), newline=None)
        return str(SeqIO.read(text, "fasta").seq).upper()
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise argparse.ArgumentTypeError(f"{argument}: expected a FASTA file of one record: {reason}") from None


def pair_scores(first: str, second: str, match: float, mismatch: float) -> Tensor:
    codes = [torch.tensor([ord(letter) for letter in text]) for text in (first, second)]
    return torch.tensor([mismatch, match], dtype=torch.float64)[(codes[0][:, None] == codes[1]).long()]


def align(scores: Tensor, gap: float, band: int | None, semiring: str) -> tuple[float, Tensor]:
    """From end to end, in "max_plus" or "log". Returns the score, and how much each pair of letters is used."""
    scores = scores.detach().requires_grad_()
    pairs = torch.nn.functional.pad(scores, (1, 0, 1, 0))[None]
    cells = pairs.new_zeros(()).expand_as(pairs)
    if semiring == "log":
        total = sparring.align.log_partition(cells, down=gap, right=gap, diagonal=pairs, band=band)
    else:
        total, _ = sparring.align.viterbi(cells, down=gap, right=gap, diagonal=pairs, band=band)
    return total.item(), torch.autograd.grad(total, scores)[0]


def align_locally(scores: Tensor, gap: float, semiring: str) -> tuple[float, Tensor]:
    scores = scores.detach().requires_grad_()
    total = sparring.align.smith_waterman(scores[None], gap, gap, temperature=float(semiring == "log"))
    return total.item(), torch.autograd.grad(total, scores)[0]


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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=read_sequence, help="a FASTA file, or the letters themselves")
    parser.add_argument("second", type=read_sequence, help="the same")
    parser.add_argument("--band", type=int, help="how far an alignment may stray (default: any distance)")
    parser.add_argument("--local", action="store_true", help="align the parts that fit best")
    parser.add_argument("--match", type=float, default=2)
    parser.add_argument("--mismatch", type=float, default=-1)
    parser.add_argument("--gap", type=float, default=-2)
    parser.add_argument("--plot", type=Path, default=Path("alignment.png"), help="default: alignment.png")
    options = parser.parse_args()
    first, second = options.first, options.second
    if not first or not second:
        parser.error("expected two sequences of at least one letter")
    if options.local and options.band is not None:
        parser.error("--band: a local alignment has none")
    if (options.band or 0) < 0 or options.gap > 0 or not math.isfinite(options.match + options.mismatch + options.gap):
        parser.error("expected a band of 0 or more, a gap of 0 or less, and finite scores")

    scores = pair_scores(first, second, options.match, options.mismatch)
    uses = {}
    for semiring, label in [("max_plus", "Best alignment"), ("log", "Log sum of all alignments")]:
        total, uses[semiring] = (
            align_locally(scores, options.gap, semiring)
            if options.local
            else align(scores, options.gap, options.band, semiring)
        )
        print(f"{label}: {total:.6f}")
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
