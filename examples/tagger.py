"""Trains a small CRF part-of-speech tagger on one CoNLL-U file, and tests it on another.

    python examples/tagger.py TRAIN.conllu TEST.conllu

Each word's emissions are a linear function of its form, affixes, shape and neighbours.
"""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sparring.nn import CRF
from treebanks import Sentence, read_conllu

UNKNOWN = 0  # the number of any feature that training did not see


def shape_of(word: str) -> str:
    classes = "".join("X" if c.isupper() else "x" if c.isalpha() else "0" if c.isdigit() else c for c in word)
    return re.sub(r"(.)\1+", r"\1\1", classes)


def features_of(words: list[str]) -> Iterator[list[str]]:
    """The same number of features for each word."""
    lower = ["<s>", "<s>", *(word.lower() for word in words), "</s>", "</s>"]
    shapes = ["<s>", *map(shape_of, words), "</s>"]
    for n, word in enumerate(words):
        own = lower[n + 2]
        parts = [word, *lower[n : n + 5], *shapes[n : n + 3], lower[n + 1][-3:], lower[n + 3][-3:], ""]
        parts += [own[-length:] for length in (1, 2, 3, 4)] + [own[:length] for length in (1, 2, 3)]
        yield [f"{kind} {part}" for kind, part in enumerate(parts)]


class Tagger(nn.Module):
    def __init__(self, sentences: list[Sentence]) -> None:
        super().__init__()
        names = {name for sentence in sentences for word in features_of(sentence.words) for name in word}
        self.features = {name: number for number, name in enumerate(sorted(names), UNKNOWN + 1)}
        self.tags = sorted({tag for sentence in sentences for tag in sentence.tags})
        self.weights = nn.Embedding.from_pretrained(torch.zeros(len(names) + 1, len(self.tags)), False, UNKNOWN)
        self.crf = CRF(len(self.tags), batch_first=True)

    def encode(self, words: list[str]) -> Tensor:
        return torch.tensor([[self.features.get(name, UNKNOWN) for name in word] for word in features_of(words)])

    def emissions(self, encoded: list[Tensor]) -> tuple[Tensor, Tensor]:
        """[sentences, words, tags], and which of the words exist."""
        device, lengths = self.crf.transitions.device, [len(sentence) for sentence in encoded]
        features = torch.cat(encoded).to(device)
        if self.training:  # so that the tagger learns to do without a word that it has not seen
            features = features.masked_fill(torch.rand(features.shape, device=device) < 0.3, UNKNOWN)
        padded = pad_sequence(list(self.weights(features).sum(1).split(lengths)), batch_first=True)
        return padded, (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(device)


def train(tagger: Tagger, sentences: list[Sentence], epochs: int) -> None:
    encoded = [tagger.encode(sentence.words) for sentence in sentences]
    tags = [torch.tensor([tagger.tags.index(tag) for tag in sentence.tags]) for sentence in sentences]
    batches = [batch.tolist() for _ in range(epochs) for batch in torch.randperm(len(sentences)).split(32)]
    optimizer = torch.optim.AdamW(tagger.parameters(), lr=0.03, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for batch in track(batches, "Training", console=Console(stderr=True)):
        emissions, mask = tagger.emissions([encoded[n] for n in batch])
        wanted = pad_sequence([tags[n] for n in batch], batch_first=True, padding_value=-100).to(mask.device)
        optimizer.zero_grad()
        (-tagger.crf(emissions, wanted, mask, "token_mean")).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def predict(tagger: Tagger, sentences: list[Sentence]) -> Iterator[list[str]]:
    tagger.eval()
    for first in range(0, len(sentences), 256):
        encoded = [tagger.encode(sentence.words) for sentence in sentences[first : first + 256]]
        for path in tagger.crf.decode(*tagger.emissions(encoded)):
            yield [tagger.tags[tag] for tag in path]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error(f"--epochs: expected 1 or more, got {options.epochs}")
    try:
        training, testing = read_conllu(options.train), read_conllu(options.test)
    except (OSError, ValueError) as error:
        sys.exit(str(error))

    torch.manual_seed(0)
    started = time.perf_counter()
    tagger = Tagger(training).to(options.device)
    train(tagger, training, options.epochs)
    print(f"Trained on {len(training):,} sentences in {time.perf_counter() - started:.0f} s", file=sys.stderr)
    predicted = list(predict(tagger, testing))
    right = [
        a == b
        for tags, sentence in zip(predicted, testing, strict=True)
        for a, b in zip(tags, sentence.tags, strict=True)
    ]
    print(" ".join(f"{word}/{tag}" for word, tag in zip(testing[0].words, predicted[0], strict=True)))
    print(f"Accuracy: {sum(right) / len(right):.2%} of {len(right):,} words")


if __name__ == "__main__":
    main()
