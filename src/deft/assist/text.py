"""A frozen T5 encoder, from `transformers`."""

import functools
from typing import Any

import torch
from torch import Tensor

from deft.extras import import_extra
from deft.files import reading

KEPT_TEXTS = 4096


@functools.lru_cache(KEPT_TEXTS)
@torch.no_grad()
def encode_text(name: str, device: torch.device, text: str) -> Tensor:  # -> [tokens, D], on the host
    tokenizer, encoder = _load(name, device)
    ids = tokenizer(text, return_tensors="pt", split_special_tokens=True).input_ids
    return encoder(ids.to(device)).last_hidden_state[0].cpu()


@functools.lru_cache(1)
def _load(name: str, device: torch.device) -> tuple[Any, Any]:
    library, dtype = import_extra("transformers", "rdt"), torch.bfloat16 if device.type == "cuda" else torch.float32
    with reading(f"the text encoder {name}"):
        tokenizer = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return tokenizer, library.T5EncoderModel.from_pretrained(name, dtype=dtype).to(device)
