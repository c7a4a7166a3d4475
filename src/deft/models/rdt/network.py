"""RDT: a transformer that denoises a chunk, attending to language and to pictures in turn.

No layer changes the conditions, so their keys and values are made once a chunk, and the language's once an instruction.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from deft.errors import require
from deft.models.rdt.diffusion import solver
from deft.models.rdt.slots import SLOTS
from deft.nn.layers import MLP, Activation, Block, Norm, sinusoid, to_bias
from deft.nn.tower import Tower, TowerConfig
from deft.ops.fused import Cache, Residual, add_norm, attend
from deft.robot.images import SquareRule
from deft.robot.window import Window, spaced

CODE_WIDTH = 256


@dataclass(frozen=True)
class RDTConfig:
    tower: TowerConfig
    images: SquareRule
    width: int = 2048
    depth: int = 28
    heads: int = 32
    horizon: int = 64
    frames: int = 2
    cameras: int = 3
    text_encoder: str | None = None
    """A frozen T5's Hub id or folder. With none, the network has a word table of its own."""
    vocabulary: int = 512
    text_width: int = 4096
    text_length: int = 1024
    norm: Literal["variance", "rms"] = "variance"
    steps: int = 5
    condition_dropout: float = 0.1
    si_units: bool = True
    """Absolute values in the robot's units, as the released weights know them, and not scaled offsets."""
    mask_padding: bool = False
    """Unused slots get no noise and no loss."""

    def __post_init__(self) -> None:
        for name in ("depth", "horizon", "frames", "steps"):
            require(0 < getattr(self, name) <= 256, f"The {name} must be from 1 to 256, got {getattr(self, name)}.")

    @property
    def window(self) -> Window:
        return Window(self.horizon, spaced(self.frames, 1))

    @property
    def state_width(self) -> int:
        return SLOTS

    @property
    def noise_shapes(self) -> dict[str, tuple[int, int]]:
        return {"action": (self.horizon, SLOTS)}


class Condition(NamedTuple):
    language: list[Cache]  # for the even layers
    bias: Tensor  # [B, 1, 1, L]: hides the language's padding
    pictures: list[Cache]  # for the odd layers
    tokens: Tensor  # [B, 2, D]: frequency and state
    mask: Tensor  # [B, 1, 128]: 1 on the robot's action slots


class Keys(Block):
    """One layer's keys and values of a condition."""

    def __init__(self, c: RDTConfig) -> None:
        super().__init__()
        self.config, self.kv = c, nn.Linear(c.width, 2 * c.width)
        self.k_norm = nn.Parameter(torch.ones(c.width // c.heads))

    def forward(self, x: Tensor) -> Cache:  # [B, T, D]
        k, v = self.kv(x).unflatten(-1, (2, self.config.heads, -1)).unbind(2)
        return _norm_heads(k, self.k_norm, self.config), v


class Layer(Block):
    def __init__(self, c: RDTConfig) -> None:
        super().__init__()
        self.config, width = c, c.width
        self.norm1, self.norm2, self.norm3 = (Norm(width, kind=c.norm) for _ in range(3))
        self.q_norm, self.k_norm, self.cross_norm = (nn.Parameter(torch.ones(width // c.heads)) for _ in range(3))
        self.qkv, self.mlp = nn.Linear(width, 3 * width), MLP(width, width, width, Activation("gelu"))
        self.out, self.cross_q, self.cross_out = (nn.Linear(width, width) for _ in range(3))

    def forward(self, stream: Residual, condition: Cache, bias: Tensor | None) -> Residual:
        c, (x, h) = self.config, self.norm1.add(stream)
        q, k, v = self.qkv(h).unflatten(-1, (3, c.heads, -1)).unbind(2)
        attended = attend(_norm_heads(q, self.q_norm, c), _norm_heads(k, self.k_norm, c), v, None)
        x, h = self.norm2.add(Residual(x, self.out(attended)))
        q = _norm_heads(self.cross_q(h).unflatten(-1, (c.heads, -1)), self.cross_norm, c)
        x, h = self.norm3.add(Residual(x, self.cross_out(attend(q, *condition, bias))))
        return Residual(x, self.mlp(h))


class Denoiser(nn.Module):
    """All that the released checkpoint holds. It starts from the encoders' outputs."""

    def __init__(self, c: RDTConfig) -> None:
        super().__init__()
        self.config, width, gelu = c, c.width, Activation("gelu")
        self.language, self.pictures = MLP(c.text_width, width, width, gelu), MLP(c.tower.width, width, width, gelu)
        self.slots = nn.Sequential(
            nn.Linear(2 * SLOTS, width), gelu, nn.Linear(width, width), gelu, nn.Linear(width, width)
        )
        self.step, self.frequency = (MLP(CODE_WIDTH, width, width, nn.SiLU()) for _ in range(2))
        tokens = c.frames * c.cameras * (c.images.side // c.tower.patch) ** 2
        self.positions, self.language_positions, self.picture_positions = (
            nn.Parameter(torch.zeros(count, width)) for count in (3 + c.horizon, c.text_length, tokens)
        )
        self.keys, self.layers = (nn.ModuleList(kind(c) for _ in range(c.depth)) for kind in (Keys, Layer))
        self.norm, self.head = Norm(width, kind=c.norm), MLP(width, width, SLOTS, gelu)

    def read(self, words: Tensor, valid: Tensor) -> tuple[list[Cache], Tensor]:  # [B, L, text width], bool [B, L]
        x = self.language(words.type_as(self.positions)) + self.language_positions[: words.shape[1]]
        return [keys(x) for keys in list(self.keys)[::2]], to_bias(valid, x.dtype)[:, None, None]

    def condition(
        self, language: tuple[list[Cache], Tensor], pictures: Tensor, state: Tensor, mask: Tensor, frequency: Tensor
    ) -> Condition:
        """`pictures` [B, T, tower width]; `state` [B, 2 * 128] with its own mask; `frequency` [B] in hertz."""
        x = self.pictures(pictures) + self.picture_positions
        tokens = torch.stack([self.frequency(self._code(frequency)), self.slots(state.type_as(x))], 1)
        return Condition(*language, [keys(x) for keys in list(self.keys)[1::2]], tokens, mask)

    def forward(self, condition: Condition, x: Tensor, step: Tensor) -> Tensor:  # [B, H, 128], [B] -> the clean chunk
        actions = self.slots(torch.cat([x, condition.mask.expand_as(x)], -1).type_as(condition.tokens))
        stream = Residual(
            torch.cat([self.step(self._code(step))[:, None], condition.tokens, actions], 1) + self.positions
        )
        for i, layer in enumerate(self.layers):
            stream = layer(
                stream, *((condition.pictures[i // 2], None) if i % 2 else (condition.language[i // 2], condition.bias))
            )
        return self.head(self.norm.add(stream)[1][:, 3:]).float()

    def sample(self, condition: Condition, noise: Tensor) -> Tensor:
        terms, mask = [noise], condition.mask
        steps, mixes = solver(self.config.steps, noise.device)
        for step, mix in zip(steps, mixes, strict=True):
            x = (torch.stack(terms, -1) * mix[: len(terms)]).sum(-1)
            terms.append(self(condition, x * mask if self.config.mask_padding else x, step.expand(len(x))))
        return terms[-1] * mask

    def _code(self, value: Tensor) -> Tensor:
        """Cosines come first."""
        return sinusoid(value, CODE_WIDTH).roll(CODE_WIDTH // 2, -1).type_as(self.positions)


class Context(NamedTuple):
    language: tuple[list[Cache], Tensor]
    blank: Tensor  # [B, 1, patches, tower width]: a picture of the background colour, which stands for an absent one
    seen: Tensor  # [B, pictures so far, patches, tower width]


class Encoders(nn.Module):
    def __init__(self, config: RDTConfig) -> None:
        super().__init__()
        self.tower = Tower(config.tower, config.tower.width)
        self.words = None if config.text_encoder else nn.Parameter(torch.randn(config.vocabulary, config.text_width))


class RDT(nn.Module):
    def __init__(self, config: RDTConfig) -> None:
        super().__init__()
        self.config, self.backbone, self.denoiser = config, Encoders(config), Denoiser(config)

    def read(self, text: Tensor, valid: Tensor) -> Context:
        """`text` is T5's output [B, L, text width], or ids [B, L]."""
        words, rule = self.backbone.words, self.config.images
        language = self.denoiser.read(text if words is None else nn.functional.embedding(text * valid, words), valid)
        picture = torch.full((1, 1, rule.side, rule.side, 3), rule.fill or 0, device=text.device)
        blank = self.backbone.tower([picture])[0].expand(len(text), -1, -1, -1)
        return Context(language, blank, blank[:, :0])

    def advance(self, context: Context, images: list[Tensor], order: tuple[int | None, ...]) -> Context:
        """`order` says which of `images`, uint8 [B, F, h, w, 3], is each of the network's cameras."""
        cameras = self.backbone.tower(images)[0].chunk(len(images), 2)
        frames = torch.stack([context.blank.expand_as(cameras[0]) if i is None else cameras[i] for i in order], 2)
        return context._replace(seen=torch.cat([context.seen, frames.flatten(1, 2)], 1))

    def decide(self, context: Context, state: Tensor, mask: Tensor, frequency: Tensor, noise: Tensor) -> Tensor:
        condition = self.denoiser.condition(context.language, context.seen.flatten(1, 2), state, mask, frequency)
        return self.denoiser.sample(condition, noise)


def _norm_heads(x: Tensor, weight: Tensor, config: RDTConfig) -> Tensor:  # [B, T, heads, d]
    return add_norm(Residual(x), weight, None, 1e-6, config.norm)[1]  # type: ignore[return-value]
