"""A language model, local or behind any OpenAI-compatible endpoint, with replies that are checked, retried and kept."""

import base64
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import cv2
import numpy as np

from deft.assist.local import LocalModel, Turn
from deft.assist.meter import Meter
from deft.errors import DeftError, require
from deft.extras import import_extra
from deft.files import cache_folder, parse, reading, replaced_file

T = TypeVar("T")
ATTEMPTS = 3  # at a valid reply; the library itself retries what fails on the way
PATIENCE = 120  # seconds for one
MAX_TOKENS = 1024


class InvalidReply(DeftError):
    """The model answers, but not as it was asked to."""


class Chat:
    def __init__(self, model: str, endpoint: str | None = None, meter: Meter | None = None) -> None:
        """Without an `endpoint`, `model` is a folder or a Hub id for `transformers`."""
        self.model, self._endpoint, self._meter = model, endpoint, meter or Meter()
        self._complete = _Endpoint(model, endpoint).complete if endpoint else LocalModel(model).complete

    def ask(self, task: str, text: str, kind: type[T], pictures: Sequence[np.ndarray] = ()) -> T:
        """`kind` is a dataclass, which may refuse values with a `DeftError`. `text` is sent apart from the `task`."""
        import pydantic

        def read(reply: str) -> T:
            return parse(kind, json.loads(reply[reply.find("{") : reply.rfind("}") + 1]), "The reply")

        schema = pydantic.TypeAdapter(kind).json_schema()
        rules = f"{task}\nReply with one JSON object, whose keys are: {', '.join(schema['properties'])}."
        return self.converse([Turn("system", [rules]), Turn("user", [*pictures, text])], read, schema)

    def converse(self, turns: Sequence[Turn], read: Callable[[str], T], schema: dict[str, Any] | None = None) -> T:
        """What `read` makes of the reply. If it raises a `ValueError`, the model is told why and asked again."""
        key = hashlib.sha256(json.dumps([self._endpoint, self.model, schema, turns], default=_data_url).encode())
        kept, question = cache_folder() / "chat" / f"{key.hexdigest()}.json", turns[-1].parts[-1]
        for _ in range(ATTEMPTS):
            if is_kept := kept.exists():
                reply = kept.read_text("utf-8")
            else:
                with self._meter.call(self.model):
                    reply = self._complete(turns, schema, MAX_TOKENS)
            try:
                with reading("the reply"):
                    found = read(reply)
            except DeftError as error:
                problem = str(error)
                turns = [*turns, Turn("assistant", [reply]), Turn("user", [f"{problem} Try again."])]
                continue
            if not is_kept:
                with replaced_file(kept) as draft:
                    draft.write_text(reply, "utf-8")
            return found
        raise InvalidReply(f"{self.model} gave no valid reply to {question!r:.80} in {ATTEMPTS} tries. {problem}")


class _Endpoint:
    """The key is the environment's `DEFT_CHAT_KEY`. `OPENAI_API_KEY` is not read, as any host could be given it."""

    def __init__(self, model: str, address: str) -> None:
        require(address.startswith(("http://", "https://")), f"An endpoint is like http://host:8000/v1, not {address}.")
        self._address, self._model, self._openai = address, model, import_extra("openai", "chat")
        private = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project"], self._openai.Omit())
        key = os.environ.get("DEFT_CHAT_KEY") or "none"
        self._client = self._openai.OpenAI(base_url=address, api_key=key, timeout=PATIENCE, default_headers=private)

    def complete(self, turns: Sequence[Turn], schema: dict[str, Any] | None, most: int) -> str:
        messages = [turn.message(lambda x: {"type": "image_url", "image_url": {"url": _data_url(x)}}) for turn in turns]
        shape = {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}
        with reading(f"an answer from {self._model} at {self._address}", self._openai.OpenAIError):
            reply = self._client.chat.completions.create(
                model=self._model, messages=messages, max_tokens=most, temperature=0, **(shape if schema else {})
            )
            return reply.choices[0].message.content or ""


def _data_url(picture: np.ndarray) -> str:
    return "data:image/png;base64," + base64.b64encode(cv2.imencode(".png", picture[..., ::-1])[1].data).decode()
