"""Trains a small CTC model to read strips of scikit-learn's handwritten digits, and draws a forced alignment.

A strip is some digits side by side with gaps of any width, and each of its columns is a frame. The model is told only
which digits a strip holds, and never where.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import sparring

BLANK, SIDE, MOST_DIGITS, WIDEST_GAP = 10, 8, 6, 4


class Strips(NamedTuple):
    pixels: Tensor  # [strips, rows, frames]
    digits: Tensor  # [strips, MOST_DIGITS]
    frames: Tensor
    counts: Tensor


def draw_strips(images: Tensor, labels: Tensor, count: int) -> Strips:
    chosen, counts = torch.randint(len(images), (count, MOST_DIGITS)), torch.randint(2, MOST_DIGITS + 1, (count,))
    ends = (torch.randint(WIDEST_GAP + 1, chosen.shape) + SIDE).cumsum(1)
    columns = (ends[..., None] - SIDE + torch.arange(SIDE)).flatten(1)
    shown = images[chosen] * (torch.arange(MOST_DIGITS) < counts[:, None])[..., None, None]
    pixels = torch.zeros(count, SIDE, MOST_DIGITS * (SIDE + WIDEST_GAP))
    pixels.scatter_(2, columns[:, None].expand(-1, SIDE, -1), shown.transpose(1, 2).flatten(2))
    return Strips(pixels, labels[chosen], ends[torch.arange(count), counts - 1], counts)


def train(images: Tensor, labels: Tensor, steps: int) -> nn.Module:
    model = nn.Sequential(
        *(nn.Conv1d(SIDE, 64, 5, padding=2), nn.ReLU(), nn.Conv1d(64, 64, 7, padding=3), nn.ReLU()),
        nn.Conv1d(64, BLANK + 1, 1),
    )
    ctc = sparring.nn.CTCLoss(BLANK, fused_log_softmax=True)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for step in range(1, steps + 1):
        strips = draw_strips(images, labels, 32)
        loss = ctc(model(strips.pixels).permute(2, 0, 1), strips.digits, strips.frames, strips.counts)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 250 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return model


def share_read(log_probs: Tensor, strips: Strips) -> float:
    """Of the strips whose likeliest class in each frame spells all of their digits."""
    right = 0
    for likeliest, digits, frames, count in zip(log_probs.argmax(2), *strips[1:], strict=True):
        spelt = likeliest[:frames].unique_consecutive()
        right += torch.equal(spelt[spelt != BLANK], digits[:count])
    return right / len(log_probs)


def draw(path: Path, strips: Strips, aligned: Tensor) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    for axes, pixels, labels in zip(figure.subplots(4), strips.pixels, aligned.tolist(), strict=False):
        axes.imshow(pixels.numpy(), cmap="Greys")
        spoken = [frame for frame, label in enumerate(labels) if label not in (BLANK, -1)]
        for frame in spoken:
            axes.axvspan(frame - 0.5, frame + 0.5, color="orangered", alpha=0.3, linewidth=0)
        axes.set_xticks(spoken, [str(labels[frame]) for frame in spoken])
        axes.set_yticks([])
    figure.suptitle("The frames that forced alignment gives to each digit")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--plot", type=Path, default=Path("digits.png"), help="default: digits.png")
    options = parser.parse_args()
    if options.steps < 10:
        parser.error(f"--steps: expected 10 or more, got {options.steps}")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: expected a file in a folder that exists, got {options.plot}")

    torch.manual_seed(0)
    data = load_digits()
    images, labels = torch.tensor(data.images, dtype=torch.float32) / 16, torch.tensor(data.target)
    is_held_out = torch.arange(len(labels)) % 5 == 0
    model = train(images[~is_held_out], labels[~is_held_out], options.steps)

    strips = draw_strips(images[is_held_out], labels[is_held_out], 500)
    with torch.no_grad():
        log_probs = model(strips.pixels).transpose(1, 2).log_softmax(2)
    print(f"Read without a fault: {share_read(log_probs, strips):.1%} of 500 strips of held-out digits")
    aligned, _ = sparring.align.forced_align(log_probs, strips.digits, strips.frames, strips.counts, BLANK)
    try:
        draw(options.plot, strips, aligned)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"{options.plot}: cannot draw the alignment: {error}")
    print(f"The alignment is in {options.plot}")


if __name__ == "__main__":
    main()
