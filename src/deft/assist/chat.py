"""A language model behind any OpenAI-compatible endpoint, with replies that are checked, retried and kept."""

import hashlib
import json
import os
from typing import Any, TypeVar

from deft.errors import DeftError, require
from deft.extras import import_extra
from deft.files import cache_folder, new_file, parse, reading

T = TypeVar("T")
ATTEMPTS = 3  # at a valid reply; the library itself retries what fails on the way
PATIENCE = 120  # seconds for one
MAX_TOKENS = 1024


class Chat:
    """The key is the environment's `DEFT_CHAT_KEY`. `OPENAI_API_KEY` is not read, as any host could be given it."""

    def __init__(self, address: str, model: str) -> None:
        require(
            address.startswith(("http://", "https://")), f"A chat endpoint is like http://host:8000/v1, not {address}."
        )
        self.address, self.model, self._openai = address, model, import_extra("openai", "chat")
        private = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project"], self._openai.Omit())
        key = os.environ.get("DEFT_CHAT_KEY") or "none"
        self._client = self._openai.OpenAI(base_url=address, api_key=key, timeout=PATIENCE, default_headers=private)

    def ask(self, task: str, text: str, kind: type[T]) -> T:
        """`kind` is a dataclass, which may refuse values with a `DeftError`. `text` is sent apart from the `task`."""
        import pydantic

        schema = pydantic.TypeAdapter(kind).json_schema()
        messages = [
            {"role": "system", "content": f"{task}\nReply with one JSON object of this schema: {json.dumps(schema)}"},
            {"role": "user", "content": text},
        ]
        key = hashlib.sha256(json.dumps([self.address, self.model, messages]).encode()).hexdigest()
        kept = cache_folder() / "chat" / f"{key}.json"
        for _ in range(ATTEMPTS):
            reply = kept.read_text("utf-8") if kept.exists() else self._complete(messages, schema)
            try:
                with reading("the reply"):
                    found = parse(kind, json.loads(reply[reply.find("{") : reply.rfind("}") + 1]), "The reply")
            except DeftError as error:
                problem = str(error)
                messages += [
                    {"role": "assistant", "content": reply},
                    {"role": "user", "content": f"{problem} Try again."},
                ]
                continue
            if not kept.exists():
                with new_file(kept) as draft:
                    draft.write_text(reply, "utf-8")
            return found
        raise DeftError(f"{self.model} gave no valid reply to {text!r:.80} in {ATTEMPTS} tries. {problem}")

    def _complete(self, messages: list[dict[str, str]], schema: dict[str, Any]) -> str:
        shape = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        with reading(f"an answer from {self.model} at {self.address}", self._openai.OpenAIError):
            reply = self._client.chat.completions.create(
                model=self.model, messages=messages, response_format=shape, max_tokens=MAX_TOKENS
            )
            return reply.choices[0].message.content or ""
