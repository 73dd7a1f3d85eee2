"""A transducer's loss with an additive joiner, which never forms the [B, T, U + 1, V] logits.

If logits[t, u] = encoded[t] + predicted[u], every normaliser is an entry of one log product. The loss is then a grid
whose moves down are blanks, and whose moves right are labels.
"""

import argparse
import time

import torch
from torch import Tensor
from torch.nn.functional import pad

import sparring

BLANK = 0


def additive_loss(encoded: Tensor, predicted: Tensor, targets: Tensor, frames: Tensor, labels: Tensor) -> Tensor:
    """[B], from `encoded` [B, T, V], `predicted` [B, U + 1, V], `targets` [B, U] and the two lengths [B]."""
    normalisers = sparring.matmul(encoded, predicted.mT, "log")
    blanks = encoded[:, :, None, BLANK] + predicted[:, None, :, BLANK] - normalisers
    heard = encoded.gather(2, targets[:, None].expand(-1, encoded.shape[1], -1))
    spoken = heard + predicted[:, :-1].gather(2, targets[:, :, None]).mT - normalisers[:, :, :-1]

    # A move is read at the cell that it enters. The last blank leaves the grid.
    down, right = pad(blanks[:, :-1], (0, 0, 1, 0)), pad(spoken, (1, 0))
    cells, lengths = blanks.new_zeros(()).expand_as(blanks), torch.stack([frames, labels + 1], 1)
    paths = sparring.align.log_partition(cells, down=down, right=right, diagonal=None, lengths=lengths)
    return -(paths + blanks[torch.arange(len(blanks), device=blanks.device), frames - 1, labels])


def joined_loss(encoded: Tensor, predicted: Tensor, targets: Tensor, frames: Tensor, labels: Tensor) -> Tensor:
    logits = encoded[:, :, None] + predicted[:, None]
    return sparring.align.rnnt_loss(logits, targets, frames, labels, BLANK, reduction="none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"utterances": 8, "frames": 200, "labels": 50, "classes": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if sparring.cuda_is_available() else "cpu")
    options = parser.parse_args()
    count, frames, labels, classes = options.utterances, options.frames, options.labels, options.classes
    if min(count, frames, labels, classes - 1) < 1:
        parser.error("expected positive sizes, and 2 classes or more")

    torch.manual_seed(0)
    with torch.device(options.device):
        halves = [torch.randn(count, length, classes, requires_grad=True) for length in (frames, labels + 1)]
        lengths = [torch.randint(length // 2 + 1, length + 1, (count,)) for length in (frames, labels)]
        targets = torch.randint(1, classes, (count, labels))
    print(f"The logits would take {4 * count * frames * (labels + 1) * classes / 2**20:,.0f} MiB")
    for name, function in {"with the logits": joined_loss, "without": additive_loss}.items():
        for _ in range(2):
            started = time.perf_counter()
            loss = function(halves[0], halves[1], targets, *lengths).mean()
            size = torch.autograd.grad(loss, halves)[0].norm().item()
            seconds = time.perf_counter() - started
        print(f"{name:>15}: loss {loss.item():.3f}; gradient's norm {size:.4f}; {seconds * 1e3:,.1f} ms")


if __name__ == "__main__":
    main()
