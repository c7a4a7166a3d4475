"""Making an RLDX for given robots: from a preset, a checkpoint, or the lower half of a vision-language model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

from tokenizers import Tokenizer

from deft.errors import require
from deft.models.family import Corpus, Family
from deft.models.rldx import network
from deft.models.rldx.config import ActionConfig, PromptConfig, RLDXConfig
from deft.models.rldx.model import RLDXModel, formalize
from deft.models.rldx.presets import MARKERS, PRESETS, with_horizon, with_modules, with_pictures
from deft.models.rldx.released.export import has_released_form
from deft.nn.tokens import fit_tokenizer
from deft.nn.vlm import VLMConfig
from deft.robot.images import ImageRule
from deft.robot.robot import Robot
from deft.robot.scaling import Scaling


def _on_vlm(vlm: VLMConfig) -> RLDXConfig:
    """The action model is the released one for a decoder 4096 wide, and in proportion for others."""
    tower, decoder = vlm.tower, replace(vlm.decoder, depth=max(vlm.decoder.depth // 2, 1))
    require(vlm.causal, "RLDX needs a causal model: Qwen3-VL or SmolVLM. For a PaliGemma, try --model pi05:<its name>.")
    heads = min(24, max(6, 24 * decoder.width // 4096))
    action = ActionConfig(heads, output_width=1024 * heads // 24, robot_width=1024 * heads // 24)
    template = vlm.template
    turn, image = (template.first[0], template.end), (template.image_start[-1], template.image_end[0])
    if tower.form == "qwen":
        return RLDXConfig(tower, decoder, PromptConfig(vlm.vocabulary, turn, image), action=action)
    # One frame at the size that SmolVLM was pretrained on, which is as costly as four of Qwen's.
    prompt = PromptConfig(vlm.vocabulary, turn, image, header="User: ")
    images = ImageRule((tower.position_grid * tower.patch) ** 2, tower.merge * tower.patch, min_area=0)
    return RLDXConfig(tower, decoder, prompt, images, action, cognition_tokens=16, frames=1)


class RLDXFamily(Family[RLDXConfig]):
    name, config, model, presets = "rldx", RLDXConfig, RLDXModel, PRESETS
    beside_adapters = r"action\.(robots|physics)\.|backbone\.(cognition|motion)"
    on_vlm: ClassVar = {"rldx": _on_vlm}
    added: ClassVar = {  # a module starts almost silent, so that what was learned survives
        r"motion\.out\.": 0.0,
        r"physics\.((history|future)\.mlp\.down|readout\.modulate)\.": 1e-5,
        r"physics\.(readout\.out|velocity\.down)\.": 1e-4,
        r"double_blocks\.\d+\.streams\.2\.(out|mlp\.down)\.|single_blocks\.\d+\.streams\.1\.out\.": 1e-4,
        r"^memory\.|\.motion\.|\.cognition$": 0.02,
    }

    def network(self, config: RLDXConfig, robots: int) -> network.RLDX:
        return network.RLDX(config, robots)

    def configure(
        self,
        config: RLDXConfig,
        robots: Sequence[Robot],
        modules: Sequence[str] = (),
        horizon: int | None = None,
        picture_side: int | None = None,
        frames: int | None = None,
        trained_delay: int | None = None,
        state_dropout: float | None = None,
        memory_dropout: float | None = None,
        physics_dropout: float | None = None,
        physics_weight: float | None = None,
    ) -> RLDXConfig:
        sensed = {sum(group.width for group in robot.physics) for robot in robots}
        absent = [module for module in modules if not getattr(config, module, None)]
        config = with_modules(with_pictures(with_horizon(config, horizon), picture_side), absent, max(sensed))
        action, flow, memory, physics = config.action, config.flow, config.memory, config.physics
        if state_dropout is not None:
            action = replace(action, state_dropout=state_dropout)
        if trained_delay is not None:
            require(
                trained_delay < action.horizon, f"trained_delay must be shorter than the horizon, {action.horizon}."
            )
            flow = replace(flow, trained_delay=trained_delay)
        if memory and memory_dropout is not None:
            memory = replace(memory, dropout=memory_dropout)
        if physics:
            dropout = physics.dropout if physics_dropout is None else physics_dropout
            physics = replace(physics, dropout=dropout, optional=physics.optional or 0 in sensed)
            if physics_weight is not None:
                physics = replace(physics, loss_weight=physics_weight, predict=physics_weight > 0)
        config = replace(config, frames=frames or config.frames)
        return replace(config, action=action, flow=flow, memory=memory, physics=physics, chunk_length=None)

    def scaling(self, config: RLDXConfig, robot: Robot, fit: Callable[[Robot, bool], Scaling]) -> Scaling:
        return fit(robot, has_released_form(config))

    def fit(self, config: RLDXConfig, corpus: Corpus, tokenizer: Tokenizer | None) -> tuple[RLDXConfig, Tokenizer]:
        state, action = corpus.widths(config.action.state_width, config.action.action_width)
        texts = (config.prompt.header + formalize(text) for text in corpus.texts)
        return (
            replace(config, action=replace(config.action, state_width=state, action_width=action)),
            tokenizer or fit_tokenizer(texts, config.prompt.vocabulary - MARKERS),
        )


RLDX = RLDXFamily()
