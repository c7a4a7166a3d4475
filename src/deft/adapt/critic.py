"""The default critic, learned from the demonstrations' own frames. It judges motion, and reads no words."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.adapt.film import Film, Verdict
from deft.data.dataset import Episode
from deft.errors import require
from deft.progress import progress
from deft.robot.images import SquareRule
from deft.robot.robot import Robot

SIDE = 32
MOST_EPISODES = 200
MOST_FRAMES = 128  # of each, evenly spread
STEPS, BATCH, RATE = 1200, 64, 2e-3
SPLICED = 0.7  # the share of samples
SPLICE_GAIN = 4  # a quarter of what changed since an earlier frame, put back, undoes all the progress between them
DONE = 0.7
NEAR = 0.05  # the finish is the first frame this near the best; an earlier one would cut off the last motion
LEEWAY = 0.2  # how far the network may run ahead of the second check, in any camera
LAST = 0.9  # what one camera must show for a finish, so that a rollout that stalls late is not taken for one
CHECKED_FRAMES = 2048


class Frames(NamedTuple):
    pictures: Tensor  # [N, cameras, 3, 32, 32]
    state: Tensor  # [N, S]


class Network(nn.Module):
    def __init__(self, cameras: int, state_width: int) -> None:
        super().__init__()
        self.eyes = nn.ModuleList(
            nn.Sequential(
                *(nn.Conv2d(3, 24, 4, 4), nn.ReLU(), nn.Conv2d(24, 32, 3, 2, 1), nn.ReLU()),
                *(nn.Flatten(), nn.Linear(32 * (SIDE // 8) ** 2, 64)),
            )
            for _ in range(cameras)
        )
        self.state = nn.Linear(state_width, 64)
        self.out = nn.Sequential(nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, pictures: Tensor, state: Tensor) -> Tensor:  # -> [N]: the logit of progress
        return self.out(sum((eye(pictures[:, i]) for i, eye in enumerate(self.eyes)), self.state(state)))[:, 0]


class LearnedCritic:
    """Progress is the share of a demonstration that has gone by, and each sub-goal has an equal part of it."""

    name = "the critic learned from the demonstrations, with a nearest-frame check"

    def __init__(self, episodes: Sequence[Episode], robot: Robot) -> None:
        require(episodes, "The critic needs a demonstration that succeeded.")
        self._robot, films = robot, []
        for episode in episodes[:: -(-len(episodes) // MOST_EPISODES)]:
            steps = np.unique(np.linspace(0, len(episode) - 1, MOST_FRAMES).round().astype(int))
            images = {name: episode.frames(name, steps) for name in robot.camera_names}
            films.append(self._shrunk(images, {name: x[steps] for name, x in episode.state.items()}))
        pictures, state = map(torch.cat, zip(*films, strict=True))
        self._middle = Frames(pictures.mean((0, 3, 4), keepdim=True), state.mean(0))
        self._spread = Frames(pictures.std((0, 2, 3, 4), keepdim=True) + 1, state.std(0) + 0.01)
        self._frames, self._lengths = self._scaled(Frames(pictures, state)), torch.tensor([len(f.state) for f in films])
        self._shares = torch.cat([torch.linspace(0, 1, length) for length in self._lengths.tolist()])
        kept = torch.linspace(0, len(state) - 1, min(len(state), CHECKED_FRAMES)).round().long()
        self._known = _outlines(self._frames.pictures[kept]), self._shares[kept]
        self.network = Network(len(robot.cameras), state.shape[1])

    def fit(self) -> None:
        optimizer = torch.optim.AdamW(self.network.parameters(), fused=True)
        with progress("Learning the critic", STEPS) as report:
            for step in range(STEPS):
                frames, shares = self._spliced()
                optimizer.param_groups[0]["lr"] = RATE * min(1, 2 * (1 - step / STEPS))
                F.binary_cross_entropy_with_logits(self.network(*frames), shares).backward()
                optimizer.step()
                optimizer.zero_grad()
                report(step)

    @torch.no_grad()
    def judge(self, film: Film, subgoals: Sequence[str]) -> Verdict:
        frames, count = self._scaled(self._shrunk(film.images, film.state)), len(subgoals)
        shares, nearest = self.network(*frames).sigmoid(), self._nearest(frames.pictures)
        checked = shares.minimum(nearest.amin(0) + LEEWAY)
        passed = torch.nonzero((checked >= DONE) & (nearest.amax(0) >= LAST))[:, 0].tolist()
        finished = [t for t in passed if shares[t] >= shares[passed].max() - NEAR]
        reached = (count * checked.cummax(0).values[:, None] - torch.arange(count)).clamp(0, 1)
        return Verdict(reached.numpy(), bool(shares.max() >= DONE), finished[0] if finished else None)

    def _nearest(self, pictures: Tensor) -> Tensor:  # -> [cameras, T]
        """The second check, with no network: the progress of the demonstrated picture nearest to each camera's."""
        known, shares = self._known
        return shares[torch.cdist(_outlines(pictures), known).argmin(-1)]

    def _spliced(self) -> tuple[Frames, Tensor]:
        """Frames in which a patch, a camera or the state is put back as it was earlier, and so is the progress.

        Demonstrations alone never show a hand that goes through the motions and leaves the thing behind.
        """
        (pictures, state), cameras = self._frames, len(self._robot.cameras)
        episode, share = torch.randint(len(self._lengths), (BATCH,)), (1.1 * torch.rand(BATCH) ** 0.7).clamp(max=1)
        first, length = (self._lengths.cumsum(0) - self._lengths)[episode], self._lengths[episode] - 1
        now, before = first + (share * length).round().long(), first + (torch.rand(BATCH) * share * length).long()
        is_spliced = (torch.rand(BATCH, cameras + 1) < 0.5) & (torch.rand(BATCH, 1) < SPLICED)
        centres, reach = (torch.randint(*span, (2, BATCH, cameras, 1)) for span in ((0, SIDE), (3, SIDE * 5 // 8)))
        rows, columns = (torch.arange(SIDE) - centres).abs() < reach
        patch = (rows & is_spliced[:, 1:, None])[..., None] & columns[..., None, :]
        change = pictures[before] - pictures[now]
        amounts = change.square().sum(2)
        undone = ((amounts * patch).sum((2, 3)) / (amounts.sum((2, 3)) + 1e-6)).amax(1)
        undone = (SPLICE_GAIN * undone + is_spliced[:, 0]).clamp(max=1)
        top, left = torch.randint(3, (2,)).tolist()
        shown = F.pad((pictures[now] + change * patch[:, :, None]).flatten(1, 2), (1, 1, 1, 1), mode="replicate")
        felt = state[before.where(is_spliced[:, 0], now)] + 0.1 * torch.randn(BATCH, state.shape[1])
        frames = Frames(shown[..., top : top + SIDE, left : left + SIDE].unflatten(1, (cameras, 3)), felt)
        return frames, self._shares[now].lerp(self._shares[before], undone)

    def _shrunk(self, images: Mapping[str, Iterable[np.ndarray]], state: Mapping[str, np.ndarray]) -> Frames:
        pictures = np.stack([[*map(SquareRule(SIDE).apply, images[name])] for name in self._robot.camera_names], 1)
        joined = np.concatenate([state[group.name] for group in self._robot.state], 1, dtype=np.float32)
        return Frames(torch.from_numpy(pictures).movedim(-1, 2).float().contiguous(), torch.from_numpy(joined))

    def _scaled(self, frames: Frames) -> Frames:
        return Frames(*((x - m) / s for x, m, s in zip(frames, self._middle, self._spread, strict=True)))


def _outlines(pictures: Tensor) -> Tensor:  # [N, cameras, 3, h, w] -> [cameras, N, features]
    """Brightness and colourfulness at half the size, so that a red thing stands for a blue one."""
    grey = pictures.mean(2, keepdim=True)
    planes = torch.cat([grey, (pictures - grey).norm(dim=2, keepdim=True)], 2)
    return F.avg_pool3d(planes, (1, 2, 2)).flatten(2).transpose(0, 1)
