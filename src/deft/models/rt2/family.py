"""Making an RT-2 or an OpenVLA-OFT for given robots, on any of our backbones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from tokenizers import Tokenizer

from deft.errors import require, require_choice
from deft.models import talker
from deft.models.family import Corpus, Family
from deft.models.initial import Numerals
from deft.models.rt2 import network
from deft.models.rt2.model import BINS, RT2Model
from deft.models.rt2.network import RT2Config
from deft.nn.decoder import DecoderConfig
from deft.nn.tower import TowerConfig
from deft.nn.vlm import Template, VLMConfig
from deft.robot.images import SquareRule
from deft.robot.robot import Robot
from deft.robot.scaling import Scaling

MODULES = ("subtasks", "state")
OPENVLA = VLMConfig(
    TowerConfig(1024, 23, heads=16, mlp_width=4096, patch=14, position_grid=16, merge=1, form="timm", registers=5),
    DecoderConfig(4096, 32, heads=32, kv_heads=32, head_width=128, mlp_width=11008, qk_norm=False),
    32_064,
    Template(first=(1,), after_prompt=(29_871,), end=2, lead=""),  # Llama's <s>, space and </s>
    tied=False,
    second_tower=TowerConfig(1152, 26, heads=16, mlp_width=4304, patch=14, position_grid=16, merge=1, form="timm"),
)


def _rt2(vlm: VLMConfig) -> RT2Config:
    """With pictures of the size that the tower knows. Qwen's takes any."""
    return RT2Config(vlm, SquareRule(256 if vlm.tower.form == "qwen" else vlm.tower.position_grid * vlm.tower.patch))


def _oft(vlm: VLMConfig) -> RT2Config:
    return replace(_rt2(replace(vlm, causal=False)), head="l1", horizon=8, has_state=True)


class RT2Family(Family[RT2Config]):
    name, config, model = "rt2", RT2Config, RT2Model
    presets: ClassVar = {
        "rt2-tiny": replace(_rt2(talker.TINY), images=talker.TINY_PICTURES, mapping="integers"),
        "oft-tiny": replace(_oft(talker.TINY), images=talker.TINY_PICTURES, horizon=4),
        "oft-7b": replace(_oft(OPENVLA), is_openvla=True),
    }
    beside_adapters = r"(state|l1)\.|placeholders"
    fresh: ClassVar = {"placeholders": 0.1}
    on_vlm: ClassVar = {"rt2": _rt2, "oft": _oft}

    def network(self, config: RT2Config, robots: int) -> network.RT2:
        return network.RT2(config)

    def configure(
        self,
        config: RT2Config,
        robots: Sequence[Robot],
        modules: Sequence[str] = (),
        horizon: int | None = None,
        picture_side: int | None = None,
        action_tokens: Any = None,
        head: Any = None,
    ) -> RT2Config:
        for module in modules:
            require_choice("module of RT-2", module, MODULES)
        head = head or config.head
        return replace(
            config,
            vlm=replace(config.vlm, causal=config.vlm.causal and head == "serial"),
            images=config.images.resized(picture_side, config.vlm.tower.patch * config.vlm.tower.merge),
            horizon=horizon or config.horizon,
            head=head,
            has_state="state" in modules or (config.has_state and head != "serial"),
            mapping=action_tokens or config.mapping,
            bins=config.bins if action_tokens in (None, config.mapping) else (),
            subtasks="subtasks" in modules,
        )

    def scaling(self, config: RT2Config, robot: Robot, fit: Callable[[Robot, bool], Scaling]) -> Scaling:
        """Bins span all that was demonstrated. Spanning percentiles would freeze a gripper that seldom closes."""
        return fit(robot, True)

    def fit(self, config: RT2Config, corpus: Corpus, tokenizer: Tokenizer | None) -> tuple[RT2Config, Tokenizer]:
        state, action = corpus.widths(config.state_width, config.action_width)
        wording = "Q: what action should the robot take to? A: Plan:. Action:"
        tokenizer = tokenizer or talker.new_tokenizer([*corpus.texts, wording])
        bins = config.bins or (talker.number_tokens(tokenizer) if config.mapping == "integers" else rare(tokenizer))
        require(bins, "This tokenizer has no single token for each integer up to 255. Use --action-tokens rare.")
        return replace(config, state_width=state, action_width=action, bins=tuple(bins or ())), tokenizer

    def numerals(self, config: RT2Config, tokenizer: Tokenizer) -> Sequence[Numerals]:
        return [{token: value for value, token in enumerate(config.bins)}]


def rare(tokenizer: Tokenizer) -> Sequence[int]:
    """BPE numbers its tokens from the most used to the least."""
    return range(tokenizer.get_vocab_size())[: -BINS - 1 : -1]


RT2 = RT2Family()
