"""Trains a small dependency parser on one CoNLL-U file, and tests it on another.

    python examples/dependency_parser.py TRAIN.conllu TEST.conllu --plot marginals.png

A BiLSTM reads the words and their gold tags, and a bilinear form scores each arc. The loss is that of a CRF over
projective trees, so gold trees with crossing arcs are left out of training.
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence

from sparring import arcs
from treebanks import Sentence, read_conllu

UNKNOWN, WIDTH, BATCH = 0, 128, 32


def is_projective(sentence: Sentence) -> bool:
    """Whether no two arcs cross, the root's included."""
    ends = [sorted(pair) for pair in enumerate(sentence.heads, 1)]
    return not any(a < c < b < d for a, b in ends for c, d in ends)


def features_of(sentence: Sentence) -> list[list[str]]:
    words = (word.lower() for word in sentence.words)
    return [
        [f"word {word}", f"suffix {word[-3:]}", f"tag {tag}"] for word, tag in zip(words, sentence.tags, strict=True)
    ]


def gold_heads(sentences: list[Sentence]) -> Tensor:
    """As `arcs` gives them: from 0, with the root's child as its own head, and -1 for padding."""
    rows = [torch.tensor([head - 1 if head else word for word, head in enumerate(own.heads)]) for own in sentences]
    return pad_sequence(rows, batch_first=True, padding_value=-1)


class Parser(nn.Module):
    def __init__(self, sentences: list[Sentence]) -> None:
        super().__init__()
        counts = Counter(name for sentence in sentences for word in features_of(sentence) for name in word)
        self.features = {name: n for n, name in enumerate((name for name in counts if counts[name] > 1), UNKNOWN + 1)}
        self.embedding, self.dropout = nn.Embedding(len(self.features) + 1, WIDTH // 4), nn.Dropout(0.3)
        self.lstm = nn.LSTM(3 * WIDTH // 4, WIDTH, 2, dropout=0.3, bidirectional=True)
        self.as_head, self.as_word = (nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.GELU()) for _ in range(2))
        self.wanted_head, self.as_root = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, sentences: list[Sentence]) -> tuple[Tensor, Tensor]:
        """The scores [sentence, head, word], and the lengths."""
        numbers = [
            [[self.features.get(name, UNKNOWN) for name in word] for word in features_of(own)] for own in sentences
        ]
        device = self.as_root.weight.device
        packed = pack_sequence([torch.tensor(own, device=device) for own in numbers], enforce_sorted=False)
        packed = packed._replace(data=self.dropout(self.embedding(packed.data).flatten(1)))
        states, lengths = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        heads, words = (self.dropout(role(self.dropout(states))) for role in (self.as_head, self.as_word))
        return (heads @ self.wanted_head(words).mT).diagonal_scatter(self.as_root(words)[..., 0], 0, 1, 2), lengths


def batches_of(sentences: list[Sentence]) -> list[list[Sentence]]:
    """Of like lengths, in a random order."""
    order = (
        (torch.tensor([len(own.words) for own in sentences]) + 4 * torch.rand(len(sentences))).argsort().split(BATCH)
    )
    return [[sentences[n] for n in order[batch].tolist()] for batch in torch.randperm(len(order)).tolist()]


def train(parser: Parser, sentences: list[Sentence], epochs: int) -> None:
    batches = [batch for _ in range(epochs) for batch in batches_of(sentences)]
    optimizer = torch.optim.AdamW(parser.parameters(), lr=5e-3, betas=(0.9, 0.9), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for batch in track(batches, "Training", console=Console(stderr=True)):
        scores, lengths = parser(batch)
        heads = gold_heads(batch).to(scores.device)
        gold = scores.gather(1, heads.clamp(min=0)[:, None])[:, 0][heads >= 0].sum()
        optimizer.zero_grad()
        ((arcs.log_partition(scores, lengths=lengths).sum() - gold) / lengths.sum()).backward()
        optimizer.step()
        schedule.step()


def attachment_scores(parser: Parser, sentences: list[Sentence]) -> list[float]:
    """The share of words with the right head: in the best tree, and where each takes its best head."""
    right = [0, 0]
    for batch in batches_of(sentences):
        scores, lengths = parser(batch)
        gold = gold_heads(batch).to(scores.device)
        greedy = scores.masked_fill((gold < 0)[..., None], -torch.inf).argmax(1)
        for n, heads in enumerate([arcs.viterbi(scores, lengths=lengths)[1], greedy]):
            right[n] += int((heads == gold)[gold >= 0].sum())
    return [count / sum(len(own.words) for own in sentences) for count in right]


def draw(parser: Parser, sentence: Sentence, path: Path) -> None:
    figure = Figure(figsize=(7, 6), layout="constrained")
    axes, places = figure.subplots(), range(len(sentence.words))
    image = axes.imshow(arcs.marginals(parser([sentence])[0])[0].cpu(), cmap="Blues", vmin=0, vmax=1)
    axes.scatter(places, gold_heads([sentence])[0], marker="x", color="tab:orange", label="gold head")
    axes.set_xticks(places, sentence.words, rotation=90, parse_math=False)
    axes.set_yticks(places, sentence.words, parse_math=False)
    axes.set(xlabel="word", ylabel="head (the word itself for the root)")
    figure.legend(loc="outside upper left")
    figure.colorbar(image, label="probability of the arc")
    figure.savefig(path)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("train", type=Path)
    arguments.add_argument("test", type=Path)
    arguments.add_argument("--plot", type=Path, default=Path("marginals.png"))
    arguments.add_argument("--epochs", type=int, default=15)
    arguments.add_argument("--device", default="cpu")
    options = arguments.parse_args()
    if options.epochs < 1:
        arguments.error(f"--epochs: expected 1 or more, got {options.epochs}")
    if not options.plot.parent.is_dir():
        arguments.error(f"--plot: expected a file in a folder that exists, got {options.plot}")
    try:
        training, testing = (read_conllu(path, with_heads=True) for path in (options.train, options.test))
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    for name, sentences in (("training", training), ("test", testing)):
        print(
            f"Not projective: {sum(not is_projective(own) for own in sentences):,} of {len(sentences):,} {name} trees"
        )
    if not (training := list(filter(is_projective, training))):
        sys.exit(f"{options.train}: expected at least one projective tree, got none")

    torch.manual_seed(0)
    started = time.perf_counter()
    parser = Parser(training).to(options.device)
    train(parser, training, options.epochs)
    print(f"Trained on {len(training):,} sentences in {time.perf_counter() - started:.0f} s", file=sys.stderr)
    with torch.no_grad():
        tree, greedy = attachment_scores(parser.eval(), testing)
        print(f"Unlabelled attachment score: {tree:.2%} for the best tree, and {greedy:.2%} for greedy heads")
        draw(parser, min(testing, key=lambda own: abs(len(own.words) - 20)), options.plot)
    print(f"Drew one sentence's marginals in {options.plot}", file=sys.stderr)


if __name__ == "__main__":
    main()
