"""Whether two clips move alike: a probe on a frozen video encoder, trained on replays whose answer is known."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from scipy.stats import mannwhitneyu
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from deft.assist.features import imagenet_planes
from deft.assist.local import load_frozen
from deft.errors import require
from deft.extras import import_extra
from deft.files import new_file, parse, reading
from deft.synth.generators import Videos

RATE = 10  # frames a second that an encoder sees
SIDE, PATCH, CONTRAST = 32, 8, 25
WINDOW, CELLS = 16, 4  # V-JEPA's frames, and the side to which its tokens are pooled
WIDTH, HEADS = 32, 4
STEPS, BATCH, LEARNING_RATE = 300, 32, 3e-3
SHIFTS = 2, 6  # tenths of a second
HELD_OUT = 1 / 3
Encoder = Callable[[Sequence[np.ndarray]], Tensor]  # uint8 [T, h, w, 3] -> [T' * tokens, D], in order of time


def differences(frames: Sequence[np.ndarray]) -> Tensor:
    """Where each frame differs from the one before. It has no weights, and hardly sees what a surface looks like."""
    small = torch.from_numpy(np.stack([cv2.resize(x, (SIDE, SIDE), interpolation=cv2.INTER_AREA) for x in frames]))
    changes = (small.float().diff(dim=0).abs().amax(-1, keepdim=True) / CONTRAST).tanh()
    return F.unfold(changes.movedim(-1, 1), PATCH, stride=PATCH).mT.flatten(0, 1)


def v_jepa(name: str) -> Encoder:
    model = load_frozen(import_extra("transformers", "synth").VJEPA2Model, name)
    side, grid = model.config.crop_size, model.config.crop_size // model.config.patch_size

    def encode(frames: Sequence[np.ndarray]) -> Tensor:
        found, padded = [], [*frames, *[frames[-1]] * (-len(frames) % WINDOW)]
        for first in range(0, len(padded), WINDOW):
            pixels = torch.from_numpy(np.stack([cv2.resize(x, (side, side)) for x in padded[first : first + WINDOW]]))
            video = imagenet_planes(pixels)[None].to(model.device, model.dtype)
            tokens = model.get_vision_features(video).view(-1, grid, grid, model.config.hidden_size)
            found.append(F.adaptive_avg_pool2d(tokens.movedim(-1, 1).float(), CELLS).flatten(2).mT.flatten(0, 1).cpu())
        return torch.cat(found)

    return encode


@dataclass(frozen=True)
class Calibration:
    """On held-out pairs."""

    threshold: float
    positives: int
    auroc: float
    auroc_shifted: float
    """Against the time-shifted negatives alone."""


class Network(nn.Module):
    """One query attends to tokens that each compare the two clips at one place and time.

    Over the two clips' tokens side by side, as in the paper, it could only average each, and so miss a shift.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.embed, self.mix = nn.Linear(features, WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.query, self.out = nn.Linear(WIDTH, HEADS), nn.Linear(HEADS * WIDTH, 1)

    def forward(self, pairs: Sequence[Tensor]) -> Tensor:  # [tokens, 2, D] each -> [B]
        a, b = F.gelu(self.embed(pad_sequence(list(pairs), batch_first=True))).unbind(2)
        x = F.gelu(self.mix(torch.cat([a * b, (a - b).abs()], -1)))
        is_padding = torch.arange(x.shape[1]) >= torch.tensor([len(pair) for pair in pairs])[:, None]
        attention = self.query(x).masked_fill(is_padding[..., None], -torch.inf).softmax(1)
        return self.out((attention.mT @ x).flatten(1))[:, 0]


class Probe:
    def __init__(self, fps: float, encoder: str | None = None) -> None:
        """It needs `fit` or `read`. `encoder` names a V-JEPA 2."""
        self._encode, self._stride = v_jepa(encoder) if encoder else differences, max(1, round(fps / RATE))

    def fit(self, alike: Iterable[tuple[Videos, Videos]], seed: int = 0) -> Calibration:
        """`alike` gives pairs of equal length. Each makes two negatives: shifted in time, and with the one before."""
        random, triples, other = np.random.default_rng(seed), [], None
        for clip, twin in alike:
            steps, own = np.arange(len(next(iter(clip.values())))), self._tokens(clip)
            shift = random.integers(*SHIFTS) * random.choice([-1, 1]) * self._stride
            if other:
                others = self._tokens(twin), self._tokens(twin, steps + shift), self._tokens(other, steps)
                triples.append([torch.stack([own, each], 1) for each in others])
            other = twin
        held = int(len(triples) * HELD_OUT)
        require(held, f"The probe needs at least four replays, and has {len(triples) + 1}.")
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self._network = Network(triples[0][0].shape[-1])
        optimizer = torch.optim.AdamW(self._network.parameters(), LEARNING_RATE)
        for _ in range(STEPS):
            rows, kinds = random.integers(held, len(triples), BATCH), random.choice([0, 0, 1, 2], BATCH)
            logits = self._network([triples[row][kind] for row, kind in zip(rows, kinds, strict=True)])
            F.binary_cross_entropy_with_logits(logits, torch.from_numpy(kinds == 0).float()).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            self.calibration = calibrate(np.stack([self._network(triple).numpy() for triple in triples[:held]]))
        return self.calibration

    @torch.no_grad()
    def score(self, clip: Videos, replayed: Videos) -> float:
        """A logit, to compare with `calibration.threshold`."""
        return self._network([torch.stack([self._tokens(clip), self._tokens(replayed)], 1)]).item()

    def write(self, path: Path) -> None:
        with new_file(path) as draft:
            save_file(self._network.state_dict(), draft, {"calibration": json.dumps(asdict(self.calibration))})

    def read(self, path: Path) -> "Probe":
        with reading(path, SafetensorError, RuntimeError), safe_open(path, "pt") as file:
            self.calibration = parse(Calibration, json.loads(file.metadata()["calibration"]), path)
            self._network = Network(file.get_tensor("embed.weight").shape[1])
            self._network.load_state_dict({name: file.get_tensor(name) for name in self._network.state_dict()})
        return self

    def _tokens(self, videos: Videos, steps: np.ndarray | None = None) -> Tensor:
        """Before a clip's start and after its end, it stands still."""
        length = len(next(iter(videos.values())))
        chosen = (np.arange(length) if steps is None else steps).clip(0, length - 1)
        chosen = np.append(chosen[: -1 : self._stride], chosen[-1])
        return torch.cat([self._encode([videos[name][t] for t in chosen]) for name in sorted(videos)])


def calibrate(logits: np.ndarray) -> Calibration:  # [N, 3]: alike, shifted, other
    """The threshold lies where the share of positives that pass exceeds that of negatives the most."""
    alike, negatives, ordered = logits[:, 0], logits[:, 1:].ravel(), np.sort(logits.ravel())
    cuts = (ordered[1:] + ordered[:-1])[:, None] / 2
    best = cuts[((alike > cuts).mean(1) - (negatives > cuts).mean(1)).argmax(), 0]
    areas = (float(mannwhitneyu(alike, x).statistic / alike.size / x.size) for x in (negatives, logits[:, 1]))
    return Calibration(float(best), len(alike), *areas)
