"""Making a BridgeVLA for a given robot, on any of our backbones."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from tokenizers import Tokenizer

from deft.errors import require
from deft.models import talker
from deft.models.bridge import network
from deft.models.bridge.model import BridgeModel
from deft.models.bridge.network import BridgeConfig
from deft.models.family import Corpus
from deft.models.pi.family import PALIGEMMA
from deft.models.spatial import SpatialFamily, demonstrated_workspace, stated_workspace
from deft.nn.tokens import fit_tokenizer
from deft.nn.vlm import VLMConfig
from deft.robot.depth import DepthRule
from deft.robot.driver import Driver
from deft.robot.hands import hands_of
from deft.robot.robot import Robot

CHUNK_SECONDS = 1.6
NEWLINE = 108  # Gemma's
RADIUS = 0.006  # of a view's side


def on_vlm(vlm: VLMConfig) -> BridgeConfig:
    """The pictures come first, so they see the instruction only if attention goes both ways."""
    side = 256 if vlm.tower.form == "qwen" else vlm.tower.position_grid * vlm.tower.patch
    return BridgeConfig(
        replace(vlm, causal=False, tied=True), DepthRule(256), side, RADIUS * side, 2 * vlm.decoder.width
    )


TINY = replace(talker.TINY, tower=replace(talker.TINY.tower, position_grid=6))


class BridgeFamily(SpatialFamily[BridgeConfig]):
    name, config, model = "bridge", BridgeConfig, BridgeModel
    presets: ClassVar = {
        "bridge-tiny": BridgeConfig(TINY, DepthRule(64), side=48, radius=1.5, hidden=32, shift=0.08, turn=15),
        "bridge-3b": on_vlm(replace(PALIGEMMA, template=replace(PALIGEMMA.template, after_prompt=(NEWLINE,)))),
    }
    beside_adapters = r"(upsampler|flags|norm|angles)\."
    on_vlm: ClassVar = {"bridge": on_vlm}

    def network(self, config: BridgeConfig, robots: int) -> network.Bridge:
        return network.Bridge(config)

    def configure(
        self,
        config: BridgeConfig,
        robots: Sequence[Robot],
        horizon: int | None = None,
        picture_side: int | None = None,
        view_side: int | None = None,
        workspace: Sequence[float] = (),
        scene_shift: float | None = None,
        scene_turn: float | None = None,
    ) -> BridgeConfig:
        side = view_side or config.side
        require(side % config.stride == 0, f"This model's views are a multiple of {config.stride} a side, not {side}.")
        return replace(
            config,
            images=config.images.resized(picture_side, 4),
            side=side,
            horizon=horizon or round(CHUNK_SECONDS * (robots[0].fps or 10)),
            workspace=stated_workspace(workspace),
            shift=config.shift if scene_shift is None else scene_shift,
            turn=config.turn if scene_turn is None else scene_turn,
        )

    def fit(self, config: BridgeConfig, corpus: Corpus, tokenizer: Tokenizer | None) -> tuple[BridgeConfig, Tokenizer]:
        hand = hands_of(robot := self.only_robot(corpus))[0]
        fitted = replace(
            config,
            rotates=bool(hand.pose.rotation),
            workspace=config.workspace or demonstrated_workspace(corpus.scalings[0]),
            driver=Driver.fit(robot, hand, corpus.episodes()),
        )
        return fitted, tokenizer or fit_tokenizer(corpus.texts, talker.NEW_WORDS - 2)


BRIDGE = BridgeFamily()
