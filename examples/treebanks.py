"""Reads treebanks in CoNLL-U."""

from pathlib import Path
from typing import NamedTuple

import conllu
from conllu.exceptions import ParseException


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]
    heads: list[int]  # from 1, with 0 for the root; empty unless they were asked for


def read_conllu(path: Path, with_heads: bool = False) -> list[Sentence]:
    """The words and their universal tags. Comments, multiword ranges and empty nodes are passed over."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            parsed = [tokens for tokens in conllu.parse_incr(file) if tokens]
    except (UnicodeDecodeError, ParseException) as error:
        raise ValueError(f"{path}: expected CoNLL-U in UTF-8: {error}") from None
    if not parsed:
        raise ValueError(f"{path}: expected at least one sentence, got none")
    return [_sentence(f"{path}, sentence {number}", tokens, with_heads) for number, tokens in enumerate(parsed, 1)]


def _sentence(place: str, tokens: conllu.TokenList, with_heads: bool) -> Sentence:
    words = [token for token in tokens if not isinstance(token["id"], tuple)]
    for number, word in enumerate(words, 1):
        if word["id"] != number or len(word) != 10:
            raise ValueError(f"{place}: expected word {number} with 10 fields, got word {word['id']} with {len(word)}")
        if word["upos"].strip() in ("", "_"):
            raise ValueError(f"{place}, word {number}: expected a tag in the fourth field, got {word['upos']!r}")
    heads = [word["head"] for word in words] if with_heads else []
    if with_heads and (None in heads or not _is_tree(heads)):
        raise ValueError(f"{place}: expected heads in the seventh field that form a tree with one root, got {heads}")
    return Sentence([word["form"] for word in words], [word["upos"].strip() for word in words], heads)


def _is_tree(heads: list[int]) -> bool:
    if heads.count(0) != 1 or min(heads) < 0 or max(heads) > len(heads):
        return False
    above = [0, *heads]
    for _ in range(len(heads).bit_length()):
        above = [above[head] for head in above]
    return not any(above)
