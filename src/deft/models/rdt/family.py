"""Making an RDT for given robots."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from tokenizers import Tokenizer

from deft.models.family import Corpus, Family
from deft.models.rdt import network
from deft.models.rdt.model import RDTModel
from deft.models.rdt.network import RDTConfig
from deft.models.rdt.slots import KINDS, LEFT, action_poses, slots_of, state_poses
from deft.nn.tokens import fit_tokenizer
from deft.nn.tower import TowerConfig
from deft.robot.images import SquareRule
from deft.robot.robot import Group, Robot
from deft.robot.scaling import Scale, Scaling

BACKGROUND = 127  # SigLIP's mean colour
SO400M = TowerConfig(1152, 27, heads=16, mlp_width=4304, patch=14, position_grid=27, merge=1, form="normed")
TINY = RDTConfig(
    TowerConfig(width=64, depth=1, heads=2, mlp_width=128, patch=8, position_grid=8, merge=1, form="normed"),
    SquareRule(64, BACKGROUND),
    width=64,
    depth=4,
    heads=2,
    horizon=8,
    frames=1,
    cameras=0,
    text_width=64,
    text_length=128,
    norm="rms",
    condition_dropout=0,
    si_units=False,
    mask_padding=True,
)


class RDTFamily(Family[RDTConfig]):
    name, config, model = "rdt", RDTConfig, RDTModel
    presets: ClassVar = {"rdt-tiny": TINY, "rdt-1b": RDTConfig(SO400M, SquareRule(384, BACKGROUND, "cubic"))}
    beside_adapters = r"denoiser\.(slots|frequency|head)\."
    # The adaptors shrink what they are given, and the positions are added after them.
    fresh: ClassVar = {r"\.words$": 3.0, r"denoiser\.positions": 0.3, "picture_positions": 0.1}

    def network(self, config: RDTConfig, robots: int) -> network.RDT:
        return network.RDT(config)

    def configure(
        self,
        config: RDTConfig,
        robots: Sequence[Robot],
        horizon: int | None = None,
        picture_side: int | None = None,
        frames: int | None = None,
        norm: Any = None,
        condition_dropout: float | None = None,
    ) -> RDTConfig:
        return replace(
            config,
            horizon=horizon or config.horizon,
            images=config.images.resized(picture_side, config.tower.patch),
            frames=frames or config.frames,
            cameras=config.cameras or max(len(robot.cameras) for robot in robots),
            norm=norm or config.norm,
            condition_dropout=config.condition_dropout if condition_dropout is None else condition_dropout,
        )

    def scaling(self, config: RDTConfig, robot: Robot, fit: Callable[[Robot, bool], Scaling]) -> Scaling:
        """Rotations are never scaled. In SI units nothing is but grippers, which run from 0 to 1."""
        if config.si_units:  # an offset does not belong in a slot of positions
            robot = replace(robot, action=tuple(replace(group, relative_to=None) for group in robot.action))
        fitted, poses = fit(robot, False), state_poses(robot) | action_poses(robot)

        def adjust(scale: Scale, group: Group, is_six_d: bool) -> Scale:
            least, most = (scale.center + scale.spread * limit for limit in (scale.low, scale.high))
            is_gripper = np.zeros(least.shape[-1], bool)
            if group.name not in poses:
                first, _, count = KINDS["gripper"]
                is_gripper = np.isin(np.array(slots_of([group], {}, robot.name)) % LEFT - first, range(count))
            is_plain = config.si_units | (is_six_d & (np.arange(len(is_gripper)) >= 3))
            center = np.where(is_plain, least * is_gripper, scale.center)
            spread = np.where(is_plain, np.where(is_gripper, most - least, 1), scale.spread)
            return Scale(center, spread, *((x - center) / np.where(spread == 0, np.inf, spread) for x in (least, most)))

        state = {g.name: adjust(fitted.state[g.name], g, False) for g in robot.state}
        action = {g.name: adjust(fitted.action[g.name], g, g.name in fitted.six_d) for g in robot.action}
        return replace(fitted, state=state, action=action)

    def fit(self, config: RDTConfig, corpus: Corpus, tokenizer: Tokenizer | None) -> tuple[RDTConfig, Tokenizer]:
        """The last id ends each instruction."""
        return config, tokenizer or fit_tokenizer([f" {text}" for text in corpus.texts], config.vocabulary - 1)


RDT = RDTFamily()
