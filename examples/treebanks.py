"""Reads treebanks in CoNLL-U."""

import re
from pathlib import Path
from typing import NamedTuple


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]
    heads: list[int]  # from 1, with 0 for the root; empty unless they were asked for


def read_conllu(path: Path, with_heads: bool = False) -> list[Sentence]:
    """The words and their universal tags. Comments, multiword ranges and empty nodes are passed over."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: expected UTF-8, as CoNLL-U is: {error}") from None
    sentences: list[Sentence] = []
    first_lines = []
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.startswith("#"):
            continue
        fields = line.split("\t")
        if len(fields) != 10 or not re.fullmatch(r"\d+([-.]\d+)?", fields[0]):
            raise ValueError(f"{path}, line {number}: expected a word's number and 9 more fields between tabs")
        if not fields[0].isdigit():
            continue
        if fields[3].strip() in ("", "_"):
            raise ValueError(f"{path}, line {number}: expected a tag in the fourth field, got {fields[3]!r}")
        if int(fields[0]) == 1 or not sentences:
            sentences.append(Sentence([], [], []))
            first_lines.append(number)
        sentences[-1].words.append(fields[1])
        sentences[-1].tags.append(fields[3].strip())
        if not with_heads:
            continue
        if int(fields[0]) != len(sentences[-1].words):
            raise ValueError(f"{path}, line {number}: expected word {len(sentences[-1].words)}, got {fields[0]}")
        if not fields[6].strip().isdecimal():
            raise ValueError(f"{path}, line {number}: expected a head's number in the seventh field, got {fields[6]!r}")
        sentences[-1].heads.append(int(fields[6]))
    if not sentences:
        raise ValueError(f"{path}: expected at least one sentence, got none")
    for number, sentence in zip(first_lines, sentences, strict=True):
        if with_heads and not _is_tree(sentence.heads):
            raise ValueError(
                f"{path}, line {number}: expected heads that form a tree with one root, got {sentence.heads}"
            )
    return sentences


def _is_tree(heads: list[int]) -> bool:
    if max(heads) > len(heads) or heads.count(0) != 1:
        return False
    above = [0, *heads]
    for _ in range(len(heads).bit_length()):
        above = [above[head] for head in above]
    return not any(above)
