"""What outside models cost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Meter:
    calls: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def call(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.take(Meter({name: 1}, {name: time.perf_counter() - began}))

    def take(self, other: "Meter") -> None:
        """Move the other's figures here."""
        for name in list(other.calls):
            self.calls[name] = self.calls.get(name, 0) + other.calls.pop(name)
            self.seconds[name] = self.seconds.get(name, 0) + other.seconds.pop(name)
