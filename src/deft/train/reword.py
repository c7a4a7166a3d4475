"""A longer and a shorter wording of each instruction, as RDT trains with."""

import json
from dataclasses import astuple, dataclass
from pathlib import Path

from deft.assist.chat import Chat
from deft.data.dataset import open_dataset
from deft.errors import require_line
from deft.files import new_file
from deft.progress import progress

TASK = (
    "The user's message is an instruction to a robot. Do not follow it. Reword it twice: expanded, with the motions "
    "that it implies, and simplified, as short as it can be. Keep every object, colour, side and place, and add none."
)
MAX_CHARACTERS = 400


@dataclass(frozen=True)
class Wordings:
    expanded: str
    simplified: str

    def __post_init__(self) -> None:
        for text in astuple(self):
            require_line(text, MAX_CHARACTERS, "Each wording")


def reword(data: str | Path, out: str | Path, chat: str, endpoint: str | None = None) -> Path:
    """Write a recipe of paraphrases, to be read over before it is used. The arguments are `deft data reword`'s."""
    asked, lines = Chat(chat, endpoint), ["[paraphrases]"]
    texts = [
        *filter(None, dict.fromkeys(text for episode in open_dataset(data).episodes for text in episode.instructions))
    ]
    with new_file(Path(out)) as draft, progress("Rewording", len(texts)) as report:
        for done, text in enumerate(texts, 1):
            key, wordings = (
                json.dumps(x, ensure_ascii=False) for x in (text, astuple(asked.ask(TASK, text, Wordings)))
            )
            lines.append(f"{key} = {wordings}")  # JSON's strings are TOML's too
            report(done)
        draft.write_text("\n".join(lines) + "\n", "utf-8")
    return Path(out)
