"""A chat model that `transformers` runs in this process. Its JSON is held to the schema, token by token."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deft.errors import require
from deft.extras import import_extra
from deft.files import reading


class Turn(NamedTuple):
    role: str
    parts: Sequence[str | np.ndarray]
    """Text, and pictures as uint8 [h, w, 3]."""

    def message(self, picture: Callable[[np.ndarray], dict[str, Any]], as_list: bool = False) -> dict[str, Any]:
        if len(self.parts) == 1 and isinstance(self.parts[0], str) and not as_list:
            return {"role": self.role, "content": self.parts[0]}
        content = [{"type": "text", "text": part} if isinstance(part, str) else picture(part) for part in self.parts]
        return {"role": self.role, "content": content}


def load_pretrained(loader: Any, name: str, **options: Any) -> Any:
    with reading(f"the model {name}", ImportError):
        return loader.from_pretrained(name, trust_remote_code=False, **options)


def load_frozen(loader: Any, name: str) -> Any:
    """On the GPU, if there is one, and in bfloat16 wherever that is quicker."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" or torch.cpu._is_avx512_bf16_supported() else torch.float32
    return load_pretrained(loader, name, dtype=dtype).to(device).requires_grad_(False)


class LocalModel:
    """Its weights are loaded when it is first asked."""

    def __init__(self, name: str) -> None:
        self._name, self._library = name, import_extra("transformers", "chat")
        config = load_pretrained(self._library.AutoConfig, name)
        self._sees = type(config) in self._library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    def complete(self, turns: Sequence[Turn], schema: dict[str, Any] | None, most: int) -> str:
        model, processor, tokenizer = self._loaded
        has_pictures = any(not isinstance(part, str) for turn in turns for part in turn.parts)
        require(self._sees or not has_pictures, f"{self._name} cannot see pictures. Choose a vision-language model.")
        messages = [
            Turn(role, [_defused(part, tokenizer) if isinstance(part, str) else part for part in parts]).message(
                lambda x: {"type": "image", "image": Image.fromarray(x)}, self._sees
            )
            for role, parts in turns
        ]
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(model.device)
        guides = [_Guide(self._vocabulary, schema)] if schema else []
        written = model.generate(**inputs, max_new_tokens=most, do_sample=False, logits_processor=guides)
        return tokenizer.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    @functools.cached_property
    def _loaded(self) -> tuple[Any, Any, Any]:
        library, name = self._library, self._name
        model = load_frozen(library.AutoModelForImageTextToText if self._sees else library.AutoModelForCausalLM, name)
        processor = load_pretrained(library.AutoProcessor, name)
        if self._sees:
            processor.image_processor.do_image_splitting = False  # SmolVLM would enlarge a robot's picture to 17 tiles
        return model, processor, processor.tokenizer if self._sees else processor

    @functools.cached_property
    def _vocabulary(self) -> Any:
        model, _, tokenizer = self._loaded
        ends, size = model.generation_config.eos_token_id, model.config.get_text_config().vocab_size
        return import_extra("llguidance.hf", "chat").from_tokenizer(tokenizer, size, int(np.ravel(ends)[0]))


class _Guide:
    def __init__(self, vocabulary: Any, schema: dict[str, Any]) -> None:
        matcher = import_extra("llguidance", "chat").LLMatcher
        compact = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = matcher.grammar_from_json_schema(schema | {"additionalProperties": False}, compact)
        self._matcher, self._has_begun = matcher(vocabulary, grammar), False

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self._has_begun:
            self._matcher.consume_token(int(ids[0, -1]))
        self._has_begun, allowed = True, np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        return scores.masked_fill(torch.from_numpy(allowed == 0).to(scores.device), -torch.inf)


def _defused(text: str, tokenizer: Any) -> str:
    """A chat template would read a special token in a user's words as that token."""
    for token in tokenizer.get_added_vocab():
        text = text.replace(token, f"{token[0]} {token[1:]}")
    return text
