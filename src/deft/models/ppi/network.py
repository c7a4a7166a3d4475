"""Three stages of attention with 3D rotary positions: point flow, keyposes, and each step's poses.

Unlike the paper's, the first stage is not told the diffusion step. So a plan encodes its scene and flow once.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.assist.detect import DETECTOR
from deft.assist.segment import SAM
from deft.models.ppi.diffusion import denoise
from deft.models.ppi.points import Abstraction, Level, choose_points
from deft.models.spatial import colours
from deft.nn.layers import MLP, frequencies, rotation, sinusoid
from deft.nn.tokens import PADDING
from deft.ops.fused import Cache, attend, rotate
from deft.robot.cloud import Workspace, fuse_features
from deft.robot.depth import DepthRule, View
from deft.robot.window import Window

POSE = 10  # xyz in the cube, a 6D rotation, and the grip
NEAR = 0.05  # metres: the scale on which a point is told where it lies from each hand


@dataclass(frozen=True)
class PPIConfig:
    images: DepthRule
    encoder: str | None = "facebook/dinov2-small"
    """With none, a point's features are its colour."""
    features: int = 384
    grid: int = 64
    """The encoder's patches along a picture's side."""
    points: int = 6144
    levels: tuple[Level, ...] = Level(3072, 0.04, 32, (64, 64, 128)), Level(1024, 0.08, 64, (128, 128, 288))
    width: int = 288
    heads: int = 8
    cross_depth: int = 2
    stage_depth: int = 4
    head_depth: int = 2
    rope: tuple[float, float] = 1, 10_000
    """The fastest turn, in radians along half of the cube; and the base."""
    vocabulary: int = 512
    horizon: int = 50
    keyframes: int = 4
    has_keyposes: bool = True
    queries: int = 200
    """Points on the thing. With none there is no point flow."""
    flow_weight: float = 600
    predicts: Literal["noise", "data"] = "noise"
    steps: int = 20
    thing: str | None = None
    detector: str = DETECTOR
    segmenter: str = SAM
    workspace: Workspace | None = None
    hands: int = 1
    rotates: bool = True
    state_width: int = 0
    """The scaled state, and then each hand's place in the cube."""

    @property
    def window(self) -> Window:
        return Window(self.horizon)

    @property
    def noise_shapes(self) -> dict[str, tuple[int, int]]:
        rows = {"action": self.horizon, "keyposes": self.keyframes * self.has_keyposes}
        return {name: (count, self.hands * POSE) for name, count in rows.items() if count}


class Tokens(NamedTuple):
    x: Tensor  # [B, T, D]
    rope: Tensor  # [B, T, d / 2]

    def then(self, others: "Tokens") -> "Tokens":
        return Tokens(*(torch.cat(pair, 1) for pair in zip(self, others, strict=True)))


class Scene(NamedTuple):
    state: Tensor  # [B, D]
    words: Tensor  # [B, D]
    caches: list[Cache]
    """Of all points, for the poses' cross-attention."""
    tokens: Tokens
    flow: Tensor  # [B, K, Q, 3]


class Layer(nn.Module):
    """Its input is modulated, and its norms follow the residuals."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.modulate, self.mlp = heads, nn.Linear(width, 2 * width), MLP(width, 2 * width, width, F.gelu)
        self.q, self.kv, self.out = nn.Linear(width, width), nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def keys(self, tokens: Tokens) -> Cache:
        k, v = self.kv(tokens.x).unflatten(2, (2, self.heads, -1)).unbind(2)
        return rotate(k, tokens.rope).type_as(v), v

    def forward(self, tokens: Tokens, code: Tensor, cache: Cache | None = None) -> Tokens:
        (scale, shift), (x, rope) = self.modulate(F.silu(code))[:, None].chunk(2, 2), tokens
        h = torch.addcmul(shift, x, 1 + scale)
        k, v = cache or self.keys(Tokens(h, rope))
        q = rotate(self.q(h).unflatten(2, (self.heads, -1)), rope).type_as(v)
        x = self.norm1(h + self.out(attend(q, k, v, None)))
        return Tokens(self.norm2(x + self.mlp(x)), rope)


class Stack(nn.ModuleList):
    def __init__(self, config: PPIConfig, depth: int) -> None:
        super().__init__(Layer(config.width, config.heads) for _ in range(depth))

    def keys(self, tokens: Tokens) -> list[Cache]:
        return [layer.keys(tokens) for layer in self if isinstance(layer, Layer)]

    def forward(self, tokens: Tokens, code: Tensor, caches: list[Cache] | None = None) -> Tokens:
        for i, layer in enumerate(self):
            tokens = layer(tokens, code, caches[i] if caches else None)
        return tokens


class Head(nn.Module):
    def __init__(self, config: PPIConfig, outputs: int) -> None:
        super().__init__()
        self.layers, self.mlp = Stack(config, config.head_depth), MLP(config.width, config.width, outputs, F.gelu)

    def forward(self, tokens: Tokens, code: Tensor, count: int) -> Tensor:  # -> float32 [B, count, outputs]
        return self.mlp(self.layers(tokens, code).x[:, :count]).float()


class PoseStage(nn.Module):
    def __init__(self, config: PPIConfig) -> None:
        super().__init__()
        self.layers, self.position = Stack(config, config.stage_depth), Head(config, 4)
        self.rotation = Head(config, 6) if config.rotates else None

    def forward(self, poses: Tokens, earlier: Tokens, code: Tensor) -> tuple[Tensor, Tokens]:  # -> [B, T, 10]
        tokens, count = self.layers(poses.then(earlier), code), poses.x.shape[1]
        at, grip = self.position(tokens, code, count).split(3, 2)
        turn = self.rotation(tokens, code, count) if self.rotation else at.new_zeros(len(at), count, 6)
        return torch.cat([at, turn, grip], 2), tokens


class PPI(nn.Module):
    def __init__(self, config: PPIConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.words = nn.Parameter(torch.randn(config.vocabulary, width))
        self.hands = nn.Parameter(torch.randn(config.hands, width))
        sizes = config.features + 3 + 3 * config.hands, config.state_width, width
        self.point, self.state, self.time = (MLP(size, width, width, F.gelu) for size in sizes)
        self.pose, self.cross = nn.Linear(9 if config.rotates else 3, width), Stack(config, config.cross_depth)
        inputs = width, *(level.widths[-1] for level in config.levels)
        self.levels = nn.ModuleList(map(Abstraction, inputs, config.levels))
        self.scene, self.step_stage = Stack(config, config.stage_depth), PoseStage(config)
        self.key_stage = PoseStage(config) if config.has_keyposes else None
        if config.queries:
            self.query, self.query_cross = MLP(3, width, width, F.gelu), Stack(config, config.cross_depth)
            self.flow = Head(config, 3 * config.keyframes)

    def forward(self, scene: Scene, noise: list[Tensor]) -> list[Tensor]:
        start = torch.cat(noise, 1).unflatten(2, (-1, POSE))
        poses = denoise(lambda x, step: self.predict(scene, x, step), start, self.config.steps, self.config.predicts)
        return list(poses.flatten(2).split([x.shape[1] for x in noise], 1))

    def encode(
        self, images: list[Tensor], maps: Tensor | None, views: View, ids: Tensor, state: Tensor, queries: Tensor
    ) -> Scene:
        """`maps` [B, V, C, h, w] are the encoder's features, and `queries` [B, Q, 3] lie in the cube."""
        config, box = self.config, self.config.workspace
        assert box
        at = choose_points(box.cloud(views), colours(images), config.points)
        maps = (torch.cat(images, 1).movedim(-1, 2) / 64 - 2) if maps is None else maps
        hands = state[:, -3 * config.hands :].unflatten(1, (1, -1, 3))
        offsets = ((at[:, :, None] - hands) * (box.half / NEAR)).tanh().flatten(2)
        features = torch.cat([fuse_features(box.in_world(at), views, maps), 2 * at, offsets], 2)
        points = self._placed(self.point(features.type_as(self.words)), at)
        code, x = self.state(state.type_as(self.words)), points.x
        for level in self.levels:
            x = level(at[:, : x.shape[1]] * box.half, x)
        tokens, is_word = Tokens(x, points.rope[:, : x.shape[1]]), (ids != PADDING)[..., None]
        words = (F.embedding(ids.clamp(min=0), self.words) * is_word).sum(1) / is_word.sum(1).clamp(min=1)
        if config.queries:
            asked = self._placed(self.query(2 * queries.type_as(self.words)) + words[:, None], queries)
            tokens = self.query_cross(asked, code, self.query_cross.keys(points)).then(tokens)
        tokens, flow = self.scene(tokens, code), queries[:, None].expand(-1, config.keyframes, -1, -1)
        if config.queries:
            flow = flow + self.flow(tokens, code, config.queries).unflatten(2, (-1, 3)).transpose(1, 2)
        return Scene(code, words, self.cross.keys(points), tokens, flow)

    def predict(self, scene: Scene, noisy: Tensor, step: Tensor) -> Tensor:  # [B, H + K, hands, 10]
        config, order = self.config, torch.arange(noisy.shape[1], device=noisy.device)
        code = scene.state + self.time(sinusoid(step, config.width).type_as(self.words))
        x = self.pose(noisy[..., : 9 if config.rotates else 3].type_as(self.words)) + self.hands
        x = x + sinusoid(order, config.width)[:, None].type_as(x) + scene.words[:, None, None]
        poses = self.cross(self._placed(x.flatten(1, 2), noisy[..., :3].flatten(1, 2)), code, scene.caches)
        steps, keys = (
            Tokens(*parts)
            for parts in zip(*(x.tensor_split([config.horizon * config.hands], 1) for x in poses), strict=True)
        )
        earlier, found = scene.tokens, []
        if self.key_stage:
            keyposes, earlier = self.key_stage(keys, earlier, code)
            found.append(keyposes)
        if self.key_stage or config.queries:
            earlier = earlier._replace(x=earlier.x.detach())
        return torch.cat([self.step_stage(steps, earlier, code)[0], *found], 1).view(noisy.shape)

    def _placed(self, x: Tensor, at: Tensor) -> Tokens:
        (fastest, base), count = self.config.rope, self.config.width // self.config.heads // 6
        return Tokens(x, rotation((fastest * at[..., None] * frequencies(count, base, at.device)).flatten(2)))
