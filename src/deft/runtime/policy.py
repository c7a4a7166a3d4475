"""Weights that many robots can share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from deft.errors import DeftError, require
from deft.models.model import Model
from deft.models.talker import Talker
from deft.nn.transforms import streamline
from deft.robot.robot import Robot
from deft.robot.window import Window
from deft.runtime.checkpoint import open_checkpoint
from deft.runtime.chunk import Chunk
from deft.runtime.devices import DTYPES, choose_device, choose_dtype, staging_device
from deft.runtime.engine import Engine
from deft.runtime.observation import Observation, check_picture
from deft.runtime.session import Noise, Session


class Policy:
    """Never changes once made. All that belongs to an episode is in a `Session`."""

    def __init__(self, model: Model, device: torch.device, dtype: str, source: str = "") -> None:
        """Takes over `model`, and rearranges its weights for speed."""
        streamline(model.network, device, fp8=dtype == "fp8")
        self.model, self.dtype, self.device = model, dtype, device
        self.source = source
        self._engine = Engine(model, self.device)

    def __repr__(self) -> str:
        return f"Policy({self.robot.name!r}, {self.device}, {self.dtype})"

    @property
    def robot(self) -> Robot:
        return self.model.robot

    @property
    def window(self) -> Window:
        """The steps that the policy looks at, and the length of its chunks."""
        return self.model.config.window

    def session(
        self, seed: int | None = None, *, rtc: Literal["guided", "trained"] | None = None, reanchor: bool = True
    ) -> Session:
        """Begin an episode.

        Args:
            seed: Makes the noise, and so the run, repeatable.
            rtc: The kind of Real-Time Chunking that `delay=` asks for. By default `trained` if the policy was.
            reanchor: Express leftover relative actions against the new state. RLDX-1's own server does not.
        """
        return Session(self._engine, seed, rtc, reanchor)

    def act_batch(
        self,
        sessions: Sequence[Session],
        observations: Sequence[Observation],
        steps: Sequence[int | None] | None = None,
        *,
        delays: Sequence[int] | None = None,
        noises: Sequence[Noise | None] | None = None,
    ) -> list[Chunk]:
        """`Session.act` for several sessions in one pass, with the actions that each would get alone."""
        count = len(sessions)
        require(len(set(sessions)) == count, "A session may appear only once in a batch.")
        require(all(session.engine is self._engine for session in sessions), "A session belongs to another policy.")
        columns = (
            observations,
            [None] * count if steps is None else steps,
            [0] * count if delays is None else delays,
            [None] * count if noises is None else noises,
        )
        require(all(len(column) == count for column in columns), f"Give one of each argument for all {count} sessions.")
        requests = [
            session.prepare(observation, step, delay, None, noise)
            for session, observation, step, delay, noise in zip(sessions, *columns, strict=True)
        ]
        answers = self._engine.act([request.job for request in requests])
        return list(map(Session.conclude, sessions, requests, answers))

    def ask(self, picture: np.ndarray, question: str) -> str:
        """The answer of a pi or an RT-2 to a question about a uint8 [h, w, 3] picture."""
        require(isinstance(question, str), f"The question should be a string, got {question!r:.60}.")
        rule = self.model.config.images
        return self.answer(rule.apply(check_picture(picture, rule))[None], [question])[0]

    def answer(self, pixels: np.ndarray, questions: Sequence[str]) -> list[str]:
        """`ask` for a batch, whose pictures [B, h, w, 3] are already of the model's size."""
        if not isinstance(self.model, Talker):
            raise DeftError("This policy has no language model that writes, so it cannot answer.")
        return self.model.answer(self._engine.run, torch.tensor(pixels)[:, None], questions)


def load(
    source: str | Path, *, robot: str | None = None, device: str | torch.device | None = None, dtype: str | None = None
) -> Policy:
    """Open a checkpoint: Deft's or a released one, as a folder, a run's folder or a Hub id.

    Args:
        source: The folder, or `owner/name[@revision]`.
        robot: Which robot, if the checkpoint knows several.
        device: By default the GPU, if there is one.
        dtype: `float32`, `bfloat16` or `fp8`. By default bfloat16 on a CUDA GPU, and float32 elsewhere.
    """
    device = choose_device(device)
    dtype = choose_dtype(dtype, device)
    stored = open_checkpoint(source)
    model = stored.load(robot, staging_device(device, dtype), DTYPES[dtype])
    return Policy(model, device, dtype, f"{stored.folder.resolve()} {model.robot.name}")
