"""Motion: how much each patch resembles its neighbours in space and time."""

from torch import Tensor, nn
from torch.nn import functional as F

from deft.models.rldx.config import MotionConfig
from deft.models.rldx.plan import plan_motion
from deft.nn.layers import Norm
from deft.nn.tower import Grids


class Motion(nn.Module):
    def __init__(self, config: MotionConfig, width: int, merge: int) -> None:
        super().__init__()
        self.config, self.merge, (span, side) = config, merge, config.window
        self.norm, self.project = Norm(width), nn.Linear(width, config.width)
        self.extract = nn.Linear(side * side, config.features, bias=False)
        self.extract_norm = nn.GroupNorm(1, config.features) if config.group_norm else nn.BatchNorm1d(config.features)
        self.fuse = nn.Linear(span * config.features, config.fused, bias=False)
        self.mix, self.out = nn.Linear(config.fused, config.width), nn.Linear(config.width, width)

    def forward(self, x: Tensor, grids: Grids) -> Tensor:  # [B, F, patches of all cameras, D]
        batch, frames, cameras, span = *x.shape[:2], len(grids), self.config.window[0]
        plan = plan_motion(self.config, frames, grids, self.merge, x.device)
        z = F.normalize(self.project(self.norm(x)), dim=-1)
        clips = z.unflatten(2, (cameras, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)  # [N, F * patches, C]
        # One product of every pair, then a look-up, is far quicker than hundreds of shifted products.
        similarity = (clips @ clips.mT).gather(2, plan.neighbours.expand(len(clips), -1, -1)) * plan.on_grid
        e = self.extract(similarity.unflatten(2, (span, -1)))  # [N, F * patches, L, features]
        if self.config.group_norm:
            e = self.extract_norm(e.permute(0, 2, 3, 1).flatten(0, 1)).unflatten(0, (-1, span)).permute(0, 3, 1, 2)
        else:
            e = self.extract_norm(e.flatten(0, 2)).view(e.shape)
        y = self.out(self.mix(F.gelu(self.fuse(F.gelu(e).flatten(2)))))
        return x + y.view(batch, cameras, frames, -1, x.shape[-1]).transpose(1, 2).flatten(2, 3)
