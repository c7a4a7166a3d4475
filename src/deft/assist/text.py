"""Frozen text encoders, from `transformers`."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from deft.assist.local import load_frozen, load_pretrained
from deft.extras import import_extra
from deft.files import reading

KEPT_TEXTS = 4096


@functools.lru_cache(KEPT_TEXTS)
@torch.no_grad()
def encode_text(name: str, device: torch.device, text: str) -> Tensor:  # -> [tokens, D], on the host
    tokenizer, encoder = _load(name, device)
    ids = tokenizer(text, return_tensors="pt", split_special_tokens=True).input_ids
    return encoder(ids.to(device)).last_hidden_state[0].cpu()


def embed_sentences(name: str, sentences: list[str]) -> Tensor:  # -> [D], of length 1
    """Their mean direction, by a sentence-transformers model with mean pooling."""
    library = import_extra("transformers", "chat")
    tokenizer, encoder = load_pretrained(library.AutoTokenizer, name), load_frozen(library.AutoModel, name)
    batch = tokenizer(sentences, return_tensors="pt", padding=True, truncation=True, split_special_tokens=True)
    hidden = encoder(**batch.to(encoder.device)).last_hidden_state.float() * batch.attention_mask[..., None]
    return F.normalize(F.normalize(hidden.sum(1)).mean(0), dim=0).cpu()


@functools.lru_cache(1)
def _load(name: str, device: torch.device) -> tuple[Any, Any]:
    library, dtype = import_extra("transformers", "rdt"), torch.bfloat16 if device.type == "cuda" else torch.float32
    with reading(f"the text encoder {name}"):
        tokenizer = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return tokenizer, library.T5EncoderModel.from_pretrained(name, dtype=dtype).to(device)
