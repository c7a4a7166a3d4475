"""Frontiers chosen by a vision-language model. It is asked on a thread of its own, so no robot waits for it."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, make_dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pydantic

from deft.assist.chat import Chat
from deft.errors import DeftError
from deft.navigation.goals import Frontier

EVERY = 25  # steps between questions, and so the most that an answer may take
OFFERED = 6
TASK = """Robots search a home for an object. The picture is their map from above: white is unexplored, the robots are \
R0, R1 and so on, and each red line with a number is a frontier, which leads to unexplored space. Give each robot a \
frontier that is near to it and likely to lead to the object. Robots should share one only if there are too few. \
The reason is one short sentence."""


@dataclass
class Tally:
    asked: int = 0
    followed: int = 0
    bad: int = 0
    """Replies that were not valid, or never came for an error."""
    late: int = 0
    last_error: str = ""


class Advice(NamedTuple):
    frontiers: dict[int, Frontier]
    reason: str


class Adviser:
    def __init__(self, chat: Chat) -> None:
        self._chat, self.tally, self._asked_at = chat, Tally(), -EVERY
        self._reply: Future[Advice] | None = None
        self._is_late = False

    def wait(self, seconds: float | None = None) -> None:
        """For the model to finish. A simulator, whose steps take no time, needs this."""
        wait([self._reply] if self._reply else [], seconds)

    def is_due(self, step: int) -> bool:
        return not self._reply and step - self._asked_at >= EVERY

    def ask(
        self, step: int, target: str, picture: np.ndarray, offered: Sequence[Frontier], metres: Mapping[int, np.ndarray]
    ) -> None:
        """`metres` has each robot's distance to each of the `offered`, by its number in the picture."""
        names, reply = [f"frontier_{i}" for i in range(len(offered))], Future[Advice]()
        fields = [(f"robot_{i}", Literal[*names]) for i in metres]
        kind = make_dataclass("Reply", [*fields, ("reason", Annotated[str, pydantic.Field(max_length=160)])])
        lines = [f"The object: {target}"]
        for i, row in metres.items():
            lines.append(f"robot_{i} is " + ", ".join(f"{x:.0f} m from {n}" for n, x in zip(names, row, strict=True)))

        def consult() -> None:
            try:
                *chosen, reason = vars(self._chat.ask(TASK, "\n".join(lines), kind, [picture])).values()
                reply.set_result(
                    Advice({r: offered[names.index(n)] for r, n in zip(metres, chosen, strict=True)}, reason)
                )
            except Exception as error:  # `hear` raises it again, unless it is the model's fault
                reply.set_exception(error)

        self._reply, self._asked_at, self._is_late = reply, step, False
        self.tally.asked += 1
        threading.Thread(target=consult, daemon=True).start()

    def hear(self, step: int) -> Advice | None:
        """The answer, once, if it has come in time."""
        if self._reply and not self._is_late and step - self._asked_at > EVERY:
            self._is_late = True
            self.tally.late += 1
        if not self._reply or not self._reply.done():
            return None
        reply, self._reply = self._reply, None
        if self._is_late:
            return None
        try:
            advice = reply.result()
        except DeftError as error:
            self.tally.bad, self.tally.last_error = self.tally.bad + 1, str(error)
            return None
        self.tally.followed += 1
        return advice
