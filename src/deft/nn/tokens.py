"""Text as token ids. Tokenizers here know no special tokens, so whatever a user types stays text."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch import Tensor

from deft.files import read_json, reading

PADDING = -1
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_qwen_tokenizer(folder: Path) -> Tokenizer:
    with reading(f"vocab.json and merges.txt in {folder}", Exception):  # the library raises nothing narrower
        return _assemble(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))


def read_tokenizer(path: Path) -> tuple[Tokenizer, dict[str, int]]:
    """A `tokenizer.json` without its special tokens, and their ids."""
    content = read_json(path)
    with reading(path, Exception):
        special = {token["content"]: token["id"] for token in content["added_tokens"]}
        plain: dict[str, object] = content | {
            "added_tokens": [token for token in content["added_tokens"] if token["content"].strip().isdigit()],
            "post_processor": None,
            "padding": None,
            "truncation": None,
        }
        return Tokenizer.from_str(json.dumps(plain)), special


def fit_tokenizer(texts: Iterable[str], size: int, numbers: int = 0) -> Tokenizer:
    """Learn the words of `texts`. Any other text still encodes, byte by byte.

    Each integer below `numbers` is one token, with the space before it.
    """
    tokenizer, alphabet = _assemble(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size - numbers, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(sorted(set(texts)), trainer)
    tokenizer.add_tokens([f" {number}" for number in range(numbers)])
    return tokenizer


def pad_ids(rows: Sequence[Sequence[int]], bucket: int = 1, least: int = 0, left: bool = True) -> Tensor:  # -> [B, T]
    """To a multiple of `bucket`."""
    ids = np.full((len(rows), -(-max(least, *map(len, rows)) // bucket) * bucket), PADDING)
    for padded, row in zip(ids, rows, strict=True):
        padded[slice(len(padded) - len(row), None) if left else slice(len(row))] = row
    return torch.from_numpy(ids)


def _assemble(model: models.BPE) -> Tokenizer:
    """Byte-level BPE in Qwen2's form."""
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    return tokenizer
