"""RLDX-1's critic for RECAP: a vision-language model that writes, as two digits, how long the task has left."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deft.data.dataset import Dataset, Episode
from deft.data.steps import Steps
from deft.data.windows import gather_once
from deft.errors import require
from deft.models.families import find_preset, split_prefix
from deft.models.rt2.model import RT2Model
from deft.models.talker import Batch, Exchange
from deft.nn.layers import to_bias
from deft.nn.vlm import VLM
from deft.robot.window import Samples
from deft.train.corpus import open_parts
from deft.train.feed import Feed
from deft.train.loop import run_steps
from deft.train.monitor import HeldOut
from deft.train.recipe import Recipe, resolve
from deft.train.start import Origin
from deft.train.team import Team
from deft.train.trainer import begin

PROMPT = "Task: {}, State: {};\nTime left:"
MOST = 99  # what the longest success has left as it begins


@dataclass(frozen=True, eq=False)
class ValueModel(RT2Model):
    longest: int = 1

    @functools.cached_property
    def digits(self) -> Tensor:
        rows = [self.tokenize(str(digit)) for digit in range(10)]
        require(all(len(row) == 1 for row in rows), "The value model's tokenizer needs a token for each digit.")
        return torch.tensor(rows)[:, 0]

    def batch(self, samples: Samples, jitter: np.ndarray | float = 0) -> Batch:
        bins = (128 * (self.scaling.encode_state(samples.state) + jitter + 1)).clip(0, 255).astype(int)
        texts = [
            PROMPT.format(text, " ".join(map(str, row))) for text, row in zip(samples.instructions, bins, strict=True)
        ]
        values = torch.from_numpy(np.rint(MOST * samples.left / self.longest).clip(0, MOST).astype(int))
        answer = self.digits[torch.stack([values // 10, values % 10], 1)]
        return Batch(self.pictures(samples), Exchange(self._prompts(texts), answer))


def expected_number(vlm: VLM, images: list[Tensor], prompt: Tensor, digits: Tensor) -> Tensor:  # -> [B]
    """Over all hundred answers. The ten first digits follow the prompt side by side, each unseen by the others."""
    hidden, caches, valid, end = vlm.read(vlm.look(images), prompt)
    x, alone = vlm.embed(digits).expand(len(prompt), -1, -1), torch.eye(10, dtype=torch.bool, device=digits.device)
    visible = torch.cat([valid[:, None].expand(-1, 10, -1), alone.expand(len(x), -1, -1)], 2)
    rope = vlm.config.decoder.rope(end.expand(-1, 10)[..., None])
    following = vlm.decoder(x, rope, to_bias(visible, x.dtype)[:, None], None, caches)[0]
    chances = vlm.logits(hidden[:, -1], digits).softmax(-1)[..., None] * vlm.logits(following, digits).softmax(-1)
    return (chances.flatten(1) * torch.arange(100, device=digits.device)).sum(1)


def open_value_model(name: str) -> Origin:
    origin = Origin.open(name if find_preset(name) or split_prefix(name)[0] else f"rt2:{name}")
    require(origin.family.name == "rt2", f"The value model is rt2-tiny or a vision-language model, not {name}.")
    return origin


class TextCritic:
    def __init__(self, origin: Origin, successes: Sequence[Dataset], like: Recipe, steps: int, device: str) -> None:
        """Trains it. `like` is the policy's recipe."""
        recipe = resolve({"steps": steps, "holdout": 0, "draws": 1}, "lora" if origin.stored else "small")
        recipe = replace(recipe, seed=like.seed, shift=like.shift, trim_idle=False, skip_bad=True)
        recipe = replace(recipe, picture_side=None if origin.stored else like.picture_side)
        parts, team = open_parts(successes, [], recipe), Team(torch.device(device))
        torch.manual_seed(recipe.seed)
        manifest, self._learner, record = begin(origin, parts, [PROMPT], recipe, team)
        longest = max(len(episode) for dataset in successes for episode in dataset.episodes)
        network: Any = self._learner.network
        self._model = ValueModel(network, manifest.tokenizer, manifest.scalings[0], longest=longest)
        models, self._micro_batch = [self._model] * len(parts), recipe.micro_batch
        feed, held_out = Feed(parts, models, recipe, team), HeldOut(parts, models, recipe)
        run_steps(self._learner, feed, held_out, record, team, lambda: None, [])

    @torch.no_grad()
    def steps_left(self, episode: Episode) -> np.ndarray:  # -> [T]
        model, steps, found = self._model, Steps([episode]), []
        for rows in np.array_split(np.arange(len(episode)), -(-len(episode) // self._micro_batch)):
            batch = model.batch(gather_once(steps, model.config.window, model.config.images, rows))
            assert batch.text
            inputs = model.network.backbone, batch.images, batch.text.prompt, model.digits
            found.append(self._learner.call(expected_number, *inputs).cpu())
        return torch.cat(found).numpy() * model.longest / MOST
