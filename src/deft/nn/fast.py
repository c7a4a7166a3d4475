"""FAST (Pertsch et al., 2025): an action chunk's rounded cosine spectrum, compressed by byte-level BPE."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from deft.errors import require
from deft.files import locate, new_folder, read_json, reading, write_json
from deft.nn.writing import FORBIDDEN, Grammar

MAX_CODE = 0x7FF  # the largest number that UTF-8 writes in two bytes
# Byte-level BPE shows a byte as itself if that is printable, and otherwise as the next character from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(b): b for b in _PRINTABLE} | {
    chr(256 + i): b for i, b in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


@dataclass(frozen=True)
class FastTokenizer:
    """Chunks are [H, d], scaled to about -1..1. A step's error has a deviation of about `0.29 / scale`."""

    bpe: str
    """The content of a `tokenizer.json`."""
    min_token: int
    """The least rounded coefficient that can be written."""
    scale: float = 10

    def __repr__(self) -> str:
        return f"FastTokenizer({len(self)} tokens, scale {self.scale:g})"

    def __len__(self) -> int:
        return self._tokenizer.get_vocab_size()

    @staticmethod
    def fit(chunks: Sequence[np.ndarray], size: int = 1024, scale: float = 10) -> "FastTokenizer":
        """Learn at most `size` tokens from chunks, which may differ in shape."""
        require(
            len(chunks) and all(np.ndim(x) == 2 and np.isfinite(x).all() for x in chunks), "Give finite chunks [H, d]."
        )
        require(size >= 256, f"A vocabulary holds the 256 bytes at least, not {size}.")
        # No chunk within the range of these has a larger coefficient, so none is clipped later.
        reach = math.ceil(scale * max(math.sqrt(len(x)) * np.abs(x).max() for x in chunks))
        require(2 * reach <= MAX_CODE, "These actions are too large for FAST. Scale them to about -1..1.")
        tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(False, use_regex=False),
            decoders.ByteLevel(),
        )
        trainer = trainers.BpeTrainer(vocab_size=size, min_frequency=2, initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator((_spell(chunk, scale, -reach) for chunk in chunks), trainer)
        return FastTokenizer(tokenizer.to_str(), -reach, scale)

    @staticmethod
    def load(source: str | Path) -> "FastTokenizer":
        """From a folder or a Hub id, such as `physical-intelligence/fast`. Its code is neither fetched nor run."""
        folder = locate(source, "model", ("*tokenizer.json", "processor_config.json"))
        settings = read_json(folder / "processor_config.json")
        path = next(folder.glob("bpe_tokenizer/tokenizer.json"), folder / "tokenizer.json")
        with reading(f"the FAST tokenizer in {folder}", Exception):  # the library raises nothing narrower
            return FastTokenizer(Tokenizer.from_file(str(path)).to_str(), settings["min_token"], settings["scale"])

    def save(self, folder: str | Path) -> None:
        with new_folder(Path(folder)) as draft:
            (draft / "tokenizer.json").write_text(self.bpe, "utf-8")
            settings = {"min_token": self.min_token, "scale": self.scale, "vocab_size": len(self)}
            write_json(draft / "processor_config.json", settings)

    def encode(self, chunk: np.ndarray) -> list[int]:
        return self._tokenizer.encode(_spell(chunk, self.scale, self.min_token)).ids

    def decode(self, tokens: Sequence[int], horizon: int, width: int, may_be_cut: bool = False) -> np.ndarray:
        """If tokens `may_be_cut` off at the end, the highest frequencies that they lack are zero."""
        from scipy.fft import idct

        text, size = self._tokenizer.decode(list(tokens)), horizon * width
        text = text.removesuffix("\N{REPLACEMENT CHARACTER}") if may_be_cut else text
        is_sound = (len(text) == size or (may_be_cut and len(text) < size)) and "\N{REPLACEMENT CHARACTER}" not in text
        require(is_sound, f"These FAST tokens do not spell the {size} numbers of a [{horizon}, {width}] chunk.")
        spectrum = np.pad(np.array(list(map(ord, text))) + self.min_token, (0, size - len(text)))
        return idct(spectrum.reshape(horizon, width) / self.scale, axis=0, norm="ortho").astype(np.float32)

    def first_numbers(self) -> dict[int, int]:
        """The coefficient with which each token starts, if that is a whole one within the fitted range."""
        firsts = ((token, ord(self._tokenizer.decode([token])[0]) + self.min_token) for token in range(len(self)))
        return {token: first for token, first in firsts if first <= -self.min_token}

    def grammar(self, numbers: int, ids: Sequence[int]) -> Grammar:
        """Allows only tokens that spell exactly so many numbers. `ids` are what a language model calls them.

        One number more or less would shift all later ones to another joint. A state is twice the numbers written,
        plus one in the middle of a two-byte number.
        """
        advances = torch.tensor([[self._advance(i, is_open) for i in range(len(self))] for is_open in (False, True)])
        states = torch.arange(2 * numbers + 1)
        steps = advances[states % 2]
        moves = states[:, None] + steps
        return Grammar(torch.tensor(ids), moves.where((steps > 0) & (moves <= 2 * numbers), FORBIDDEN).int())

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self.bpe)

    def _advance(self, token: int, is_open: bool) -> int:
        """How many states a token moves on, or 0 if it cannot come here. `is_open` if a second byte is awaited."""
        states = 0
        for byte in map(_BYTES.get, self._tokenizer.id_to_token(token) or ""):
            if byte is None or not (0x80 <= byte < 0xC0 if is_open else byte < 0x80 or 0xC2 <= byte < 0xE0):
                return 0
            states, is_open = states + (2 if byte < 0x80 else 1), byte >= 0xC2
        return states


def _spell(chunk: np.ndarray, scale: float, min_token: int) -> str:
    """One character for each coefficient, lowest frequency first."""
    from scipy.fft import dct

    codes = np.rint(dct(chunk, axis=0, norm="ortho") * scale) - min_token
    return "".join(map(chr, codes.clip(0, MAX_CODE).astype(int).ravel().tolist()))
