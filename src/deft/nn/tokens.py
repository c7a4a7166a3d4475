"""Byte-level BPE in Qwen2's form. It knows no special tokens, so whatever a user types stays text."""

import json
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from deft.files import read_json, reading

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
            "added_tokens": [],
            "post_processor": None,
            "padding": None,
            "truncation": None,
        }
        return Tokenizer.from_str(json.dumps(plain)), special


def fit_tokenizer(texts: Iterable[str], size: int) -> Tokenizer:
    """Learn the words of `texts`. Any other text still encodes, byte by byte."""
    tokenizer, alphabet = _assemble(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(sorted(set(texts)), trainer)
    return tokenizer


def _assemble(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    return tokenizer
