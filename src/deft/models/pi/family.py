"""Making a pi for given robots: from a preset, a checkpoint or a PaliGemma."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from tokenizers import Tokenizer
from torch import Tensor

from deft.errors import require, require_choice
from deft.models import talker
from deft.models.family import Corpus, Family
from deft.models.initial import Numerals
from deft.models.pi.config import PiConfig
from deft.models.pi.model import BOX_PLACES, PiModel
from deft.models.pi.network import Pi
from deft.nn import hub
from deft.nn.decoder import DecoderConfig
from deft.nn.fast import FastTokenizer
from deft.nn.flow import FlowConfig
from deft.nn.tower import TowerConfig
from deft.nn.vlm import Template, VLMConfig
from deft.robot.images import SquareRule
from deft.robot.robot import Robot

KINDS = ("pi0", "pi05", "pi0-fast")
MODULES = ("fast", "subtasks", "boxes")
LAST_SPARE = 257_023  # PaliGemma's <loc1023>; its 128 segmentation tokens follow
TEMPLATE = Template(before_prompt=(2,), end=1, lead="")  # Gemma's <bos> and <eos>
SMALL_FAST = 384  # tokens, for a model from random weights, which must learn what each means
PALIGEMMA = hub.paligemma(
    TowerConfig(1152, 27, heads=16, mlp_width=4304, patch=14, position_grid=16, merge=1, form="paligemma"),
    DecoderConfig(2048, 18, heads=8, kv_heads=1, head_width=256, mlp_width=16384, qk_norm=False, activation="geglu"),
    257_152,
    TEMPLATE,
)


def expert_for(decoder: DecoderConfig, adaptive: bool) -> DecoderConfig:
    """In the proportions of the released one, but no smaller than a tiny backbone."""
    width, mlp_width = max(64, decoder.width // 2), max(128, decoder.mlp_width // 4)
    return replace(decoder, width=width, mlp_width=mlp_width, adaptive=adaptive)


def pictures(tower: TowerConfig) -> SquareRule:
    return SquareRule(tower.position_grid * tower.patch, fill=0, filter="linear")


def _on_vlm(kind: str, vlm: VLMConfig) -> PiConfig:
    require(not vlm.causal, f"{kind} is built on a PaliGemma. For other backbones, try rt2: or oft:.")
    vlm = replace(vlm, template=replace(vlm.template, after_prompt=()))
    expert = None if kind == "pi0-fast" else expert_for(vlm.decoder, kind == "pi05")
    state: Any = "token" if kind == "pi0" else "text"
    return PiConfig(
        vlm, pictures(vlm.tower), expert, state, min(LAST_SPARE, vlm.vocabulary - 1), learns_fast=not expert
    )


def _tiny(kind: str) -> PiConfig:
    config, flow = _on_vlm(kind, talker.TINY), FlowConfig(predicts="data")
    return replace(
        config, images=talker.TINY_PICTURES, horizon=8 if config.expert else 4, state_width=0, action_width=0, flow=flow
    )


class PiFamily(Family[PiConfig]):
    name, config, model = "pi", PiConfig, PiModel
    presets: ClassVar = {f"{kind}-tiny": _tiny(kind) for kind in KINDS} | {
        f"{k}-3b": _on_vlm(k, PALIGEMMA) for k in KINDS
    }
    beside_adapters = r"expert\.(embed|out|state|time)\."
    on_vlm: ClassVar = {kind: functools.partial(_on_vlm, kind) for kind in KINDS}

    def network(self, config: PiConfig, robots: int) -> Pi:
        return Pi(config)

    def configure(
        self,
        config: PiConfig,
        robots: Sequence[Robot],
        modules: Sequence[str] = (),
        horizon: int | None = None,
        picture_side: int | None = None,
        flow_weight: float | None = None,
        insulate: bool = False,
    ) -> PiConfig:
        """What a checkpoint learned beside its actions goes on only if `modules` asks for it: new data may lack it."""
        for module in modules:
            require_choice("module of pi", module, MODULES)
        expert, state = config.expert, config.state
        if flow_weight == 0:
            expert, state = None, "text"
        elif flow_weight and not expert:
            expert = expert_for(config.vlm.decoder, adaptive=True)
        return replace(
            config,
            images=config.images.resized(picture_side, config.vlm.tower.patch * config.vlm.tower.merge),
            horizon=horizon or config.horizon,
            expert=expert,
            state=state,
            flow_weight=flow_weight or 1.0,
            insulated=insulate,
            learns_fast="fast" in modules or not expert,
            subtasks="subtasks" in modules,
            boxes="boxes" in modules,
        )

    def fit(self, config: PiConfig, corpus: Corpus, tokenizer: Tokenizer | None) -> tuple[PiConfig, Tokenizer]:
        state, action = corpus.widths(config.state_width, config.action_width)
        is_small = config.vlm.vocabulary < 4 * BOX_PLACES
        spare = max(BOX_PLACES * config.boxes, (SMALL_FAST if is_small else 1024) * config.learns_fast)
        if not tokenizer:  # a new vocabulary gets ids of its own for actions and boxes
            size = config.vlm.vocabulary + spare
            config = replace(config, vlm=replace(config.vlm, vocabulary=size), last_spare=size - 1)
            tokenizer = talker.new_tokenizer([*corpus.texts, "Task: State:;\nAction: Subtask: Box, subtask:"])
        has_room = not is_small or config.last_spare + 1 - spare >= min(talker.NEW_WORDS, tokenizer.get_vocab_size())
        require(
            has_room or not spare,
            "This model's vocabulary has no room for FAST or box tokens. Train them in from the start.",
        )
        if config.learns_fast and not config.fast:
            chunks = [chunk for part in corpus.chunks() for chunk in part]
            config = replace(config, fast=FastTokenizer.fit(chunks, SMALL_FAST if is_small else 1024))
        return replace(config, state_width=state, action_width=action), tokenizer

    def initial(self, name: str, shape: torch.Size, config: PiConfig, tokenizer: Tokenizer, is_added: bool) -> Tensor:
        """Adaptive norms start as plain ones. With their gates shut, as in openpi, a small expert learns far later."""
        if name == "expert.modulate.bias" and config.expert:
            return torch.tensor([1.0, 0, 1]).repeat_interleave(config.expert.width).repeat(2 * config.expert.depth + 1)
        return super().initial(name, shape, config, tokenizer, is_added)

    def numerals(self, config: PiConfig, tokenizer: Tokenizer) -> Sequence[Numerals]:
        found = [{token: value for value, token in enumerate(talker.number_tokens(tokenizer) or ())}]
        found.append({config.last_spare - place: -place for place in range(BOX_PLACES * config.boxes)})
        if config.fast:
            found.append({config.last_spare - token: value for token, value in config.fast.first_numbers().items()})
        return list(filter(None, found))


PI = PiFamily()
