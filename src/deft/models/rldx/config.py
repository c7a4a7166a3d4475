"""Everything that fixes an RLDX network and its inputs."""

from dataclasses import dataclass, field

from deft.errors import require
from deft.nn.decoder import DecoderConfig
from deft.nn.flow import FlowConfig
from deft.nn.tower import TowerConfig
from deft.robot.images import ImageRule
from deft.robot.window import Window, spaced


@dataclass(frozen=True)
class PromptConfig:
    vocabulary: int
    turn_markers: tuple[int, int]
    """Token ids that open and close the user's turn."""
    image_markers: tuple[int, int]
    formalize: bool = True
    """Lower-case the instruction and drop its punctuation."""
    image_first: bool = False
    header: str = "user\n"


@dataclass(frozen=True)
class ActionConfig:
    """The multi-stream action transformer (MSAT)."""

    heads: int = 24
    head_width: int = 64
    double_depth: int = 4
    single_depth: int = 8
    mlp_ratio: float = 4.0
    output_width: int = 1024
    robot_width: int = 1024
    """Hidden width of the layers that belong to one robot."""
    state_width: int = 64
    action_width: int = 64
    """States and actions are padded to these."""
    horizon: int = 16
    positions: int = 1024
    """Rows of learned action positions; 0 for none."""
    theta: float = 10_000.0
    norm_cognition: bool = False
    dropout: float = 0.2
    state_dropout: float = 0.0
    mask_padding: bool = False
    """RLDX-1.1's rule: padding columns are held at zero, and each sample weighs the same in the loss."""

    @property
    def width(self) -> int:
        return self.heads * self.head_width


@dataclass(frozen=True)
class MotionConfig:
    after_block: int = 9
    width: int = 512
    window: tuple[int, int] = (5, 9)
    """Frames, and patches a side, that each patch is compared with."""
    features: int = 256
    fused: int = 512
    group_norm: bool = False


@dataclass(frozen=True)
class MemoryConfig:
    decoder: DecoderConfig
    tokens: int = 16
    length: int = 4
    stride: int = 16
    concat: bool = True
    """Whether what is recalled follows the cognition tokens or replaces the last of them."""
    causal: bool = True
    dropout: float = 0.2


@dataclass(frozen=True)
class PhysicsConfig:
    width: int
    history: tuple[int, ...] = (0,)
    predict: bool = True
    """Whether the signal's future flows beside the actions."""
    optional: bool = False
    """Whether the model was trained to act without the signal too."""
    loss_weight: float = 0.1
    dropout: float = 0.0


@dataclass(frozen=True)
class RLDXConfig:
    tower: TowerConfig
    decoder: DecoderConfig
    prompt: PromptConfig
    images: ImageRule = field(default_factory=ImageRule)
    action: ActionConfig = field(default_factory=ActionConfig)
    flow: FlowConfig = field(default_factory=FlowConfig)
    cognition_tokens: int = 64
    frames: int = 4
    frame_stride: int = 2
    compress_layer: int = 4
    """From this decoder layer on, the past frames are one token."""
    chunk_length: int | None = None
    """Actions that the robot gets, if fewer than the horizon."""
    motion: MotionConfig | None = None
    memory: MemoryConfig | None = None
    physics: PhysicsConfig | None = None

    def __post_init__(self) -> None:
        counts = {"frames": self.frames, "frame stride": self.frame_stride, "flow steps": self.flow.steps}
        for name, count in (counts | {"horizon": self.action.horizon}).items():
            require(0 < count <= 1024, f"The {name} must be from 1 to 1024, got {count}.")
        depths = self.tower.depth, self.decoder.depth, self.action.double_depth, self.action.single_depth
        require(all(0 < depth <= 256 for depth in depths), f"Each depth must be from 1 to 256, got {depths}.")
        token = self.tower.merge * self.tower.patch
        require(self.images.multiple % token == 0, f"Image sides must be rounded to a multiple of {token}.")
        require(len(self.tower.taps) <= self.compress_layer, "Each tap of the tower must join before the compression.")
        require(self.window.horizon <= self.action.horizon, "The robot's chunk is longer than the model's horizon.")
        require(not 0 < self.action.positions < self.action.horizon, "The horizon is longer than the position table.")
        require(not self.motion or self.motion.after_block < self.tower.depth, "Motion follows a block that is absent.")
        require(not self.memory or self.memory.tokens <= self.cognition_tokens, "Memory keeps more tokens than exist.")

    @property
    def window(self) -> Window:
        physics, horizon = self.physics, self.action.horizon
        return Window(
            horizon=self.chunk_length or horizon,
            frames=spaced(self.frames, self.frame_stride),
            memory=spaced(self.memory.length, self.memory.stride) if self.memory else (0,),
            physics=physics.history if physics else (),
            physics_future=tuple(range(1, horizon + 1)) if physics and physics.predict else (),
        )

    @property
    def state_width(self) -> int:
        return self.action.state_width

    @property
    def noise_shapes(self) -> dict[str, tuple[int, int]]:
        shapes = {"action": (self.action.horizon, self.action.action_width)}
        if self.physics and self.physics.predict:
            shapes["physics"] = (self.action.horizon, self.physics.width)
        return shapes
