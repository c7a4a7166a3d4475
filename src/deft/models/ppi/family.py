"""Making a PPI for a given robot."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from tokenizers import Tokenizer

from deft.errors import require
from deft.models.family import Corpus
from deft.models.ppi import network
from deft.models.ppi.model import PPIModel
from deft.models.ppi.network import PPIConfig
from deft.models.ppi.points import Level
from deft.models.spatial import SpatialFamily, demonstrated_workspace, stated_workspace
from deft.nn.tokens import fit_tokenizer
from deft.robot.depth import DepthRule
from deft.robot.hands import hands_of
from deft.robot.robot import Robot

TINY = PPIConfig(
    DepthRule(64),
    encoder=None,
    features=3,
    points=160,
    levels=(Level(48, 0.04, 6, (32, 48)), Level(16, 0.08, 6, (48, 72))),
    width=72,
    heads=3,
    cross_depth=1,
    stage_depth=1,
    head_depth=0,
    rope=(4, 100),
    horizon=8,
    keyframes=2,
    queries=8,
    flow_weight=30,
    predicts="data",
    steps=4,
)


class PPIFamily(SpatialFamily[PPIConfig]):
    name, config, model = "ppi", PPIConfig, PPIModel
    presets: ClassVar = {
        "ppi-tiny": TINY,
        "ppi-small": replace(TINY, images=DepthRule(128), encoder="facebook/dinov2-small", features=384, grid=16),
        "ppi-base": PPIConfig(DepthRule(256)),
    }
    beside_adapters = "."
    fresh: ClassVar = {r"\.modulate\.": 0.0, "^hands": 0.5}

    def network(self, config: PPIConfig, robots: int) -> network.PPI:
        return network.PPI(config)

    def configure(
        self,
        config: PPIConfig,
        robots: Sequence[Robot],
        horizon: int | None = None,
        picture_side: int | None = None,
        workspace: Sequence[float] = (),
        without: Sequence[str] = (),
        flow_weight: float | None = None,
        thing: str | None = None,
        detector: str | None = None,
        segmenter: str | None = None,
    ) -> PPIConfig:
        images, queries = config.images.resized(picture_side, 4), config.queries * ("flow" not in without)
        require(
            images.side**2 >= config.points, f"Pictures of {images.side} a side have too few points for this model."
        )
        require(not queries or thing or config.thing, "Name what the hands move with --thing, or add --without flow.")
        return replace(
            config,
            images=images,
            horizon=horizon or config.horizon,
            workspace=stated_workspace(workspace),
            has_keyposes=config.has_keyposes and "keyposes" not in without,
            queries=queries,
            flow_weight=config.flow_weight if flow_weight is None else flow_weight,
            thing=thing or config.thing,
            detector=detector or config.detector,
            segmenter=segmenter or config.segmenter,
        )

    def fit(self, config: PPIConfig, corpus: Corpus, tokenizer: Tokenizer | None) -> tuple[PPIConfig, Tokenizer]:
        hands, scaling = hands_of(self.only_robot(corpus)), corpus.scalings[0]
        fitted = replace(
            config,
            workspace=config.workspace or demonstrated_workspace(scaling),
            hands=len(hands),
            rotates=any(hand.pose.rotation for hand in hands),
            state_width=scaling.state_width + 3 * len(hands),
        )
        return fitted, tokenizer or fit_tokenizer(corpus.texts, config.vocabulary)


PPI = PPIFamily()
