"""Named sizes, and the changes that a recipe can make to them."""

import math
from collections.abc import Collection
from dataclasses import replace

from deft.errors import require, require_choice
from deft.models.rldx.config import ActionConfig, MemoryConfig, MotionConfig, PhysicsConfig, PromptConfig, RLDXConfig
from deft.nn.decoder import DecoderConfig
from deft.nn.flow import FlowConfig
from deft.nn.tower import TowerConfig
from deft.robot.images import ImageRule
from deft.robot.window import spaced

MODULES = ("motion", "memory", "physics")
MARKERS = 4  # the last ids of a new vocabulary


def _prompt(vocabulary: int) -> PromptConfig:
    return PromptConfig(vocabulary, (vocabulary - 4, vocabulary - 3), (vocabulary - 2, vocabulary - 1))


PRESETS = {
    "rldx-tiny": RLDXConfig(
        TowerConfig(width=64, depth=1, heads=2, mlp_width=128, patch=8, position_grid=8),
        DecoderConfig(width=64, depth=2, heads=2, kv_heads=2, head_width=32, mlp_width=128, sections=(6, 5, 5)),
        _prompt(512),
        ImageRule(max_area=64 * 64, multiple=16, min_area=0),
        ActionConfig(
            heads=2,
            head_width=32,
            double_depth=1,
            single_depth=1,
            mlp_ratio=2,
            output_width=64,
            robot_width=128,
            state_width=0,
            action_width=0,
            horizon=8,
            positions=8,
            dropout=0,
        ),
        FlowConfig(predicts="data"),
        cognition_tokens=4,
        frames=1,
        compress_layer=1,
    ),
    "rldx-1": RLDXConfig(
        TowerConfig(width=1152, depth=27, heads=16, mlp_width=4304, patch=16, position_grid=48, taps=(8, 16, 24)),
        DecoderConfig(
            4096, 18, heads=32, kv_heads=8, head_width=128, mlp_width=12288, theta=5e6, sections=(24, 20, 20)
        ),
        _prompt(153_720),
    ),
}


def with_modules(config: RLDXConfig, modules: Collection[str], physics_width: int) -> RLDXConfig:
    """Add modules in proportion to the model. At the released size they are the released ones."""
    for module in modules:
        require_choice("module", module, MODULES)
    if "motion" in modules:
        width = config.tower.width * 4 // 9 // 8 * 8
        side = min(9, math.isqrt(config.images.max_area) // config.tower.patch // 2 | 1)  # half the picture
        motion = MotionConfig(config.tower.depth // 3, width, (5, side), features=width // 2, fused=width)
        config = replace(config, motion=motion, frames=max(config.frames, 4))
    if "memory" in modules:
        width, heads = config.decoder.width, max(1, config.decoder.heads // 2)
        decoder = DecoderConfig(width, 2, heads, heads, width // heads, 4 * width, eps=1e-5, qk_norm=False)
        config = replace(config, memory=MemoryConfig(decoder, tokens=min(16, config.cognition_tokens)))
    if "physics" in modules:
        require(physics_width, "The physics module needs force or touch signals, and this robot has none.")
        config = replace(config, physics=PhysicsConfig(physics_width, spaced(min(16, config.action.horizon), 1)))
    return config


def with_horizon(config: RLDXConfig, horizon: int | None) -> RLDXConfig:
    if horizon is None:
        return config
    positions = config.action.positions and max(config.action.positions, horizon)
    return replace(config, action=replace(config.action, horizon=horizon, positions=positions), chunk_length=None)


def with_pictures(config: RLDXConfig, side: int | None) -> RLDXConfig:
    if side is None:
        return config
    rule = config.images
    require(side >= rule.multiple, f"This model's pictures are at least {rule.multiple} pixels a side, not {side}.")
    return replace(config, images=replace(rule, max_area=side**2, min_area=min(side**2, rule.min_area)))
