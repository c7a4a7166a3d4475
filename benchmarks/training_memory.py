"""The peak of the tensors in a training step of pi or RT-2, traced with shapes alone, so it needs no GPU.

python benchmarks/training_memory.py pi05-3b lora
"""

import sys
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from deft.data.windows import gather_once
from deft.data.writer import Recording, write_dataset
from deft.nn import vlm, weights
from deft.robot.robot import ActionGroup, Camera, Group, Robot
from deft.train import learner
from deft.train.corpus import open_parts
from deft.train.recipe import resolve
from deft.train.start import Origin
from deft.train.team import Team

SIZE, JOINTS = (256, 256), 14
ROBOT = Robot(
    "pair",
    tuple(Camera(name, SIZE) for name in "abc"),
    (Group("joints", JOINTS),),
    (ActionGroup("joints", JOINTS),),
    fps=30,
)


class Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count(result := function(*args, **(kwargs or {})))
        return result

    def count(self, tensors: Any) -> None:
        tree_map_only(
            torch.Tensor, lambda x: self.live.setdefault(x.untyped_storage(), x.untyped_storage().nbytes()), tensors
        )
        self.peak = max(self.peak, sum(self.live.values()))


def peak(preset: str, recipe_name: str, folder: Path) -> float:
    random, recipe = np.random.default_rng(0), resolve({"base": recipe_name, "precision": "bfloat16", "holdout": 0}, "")
    joints = {"joints": random.normal(0, 0.02, (60, JOINTS)).cumsum(0)}
    images = {name: random.integers(256, size=(60, *SIZE, 3), dtype=np.uint8) for name in ROBOT.camera_names}
    write_dataset(folder, ROBOT, [Recording("fold the towel and lay it in the basket", images, joints, joints)])
    parts, origin = open_parts([folder], [], recipe), Origin.open(preset)
    manifest = origin.manifest(config := origin.configure(parts, recipe), parts, recipe, [])
    model = origin.family.model(origin.family.blank(config), manifest.tokenizer, manifest.scalings[0])
    batch = model.batch(gather_once(parts[0].steps, config.window, config.images, np.arange(recipe.micro_batch)))
    draws, shapes = model.draw(recipe.micro_batch, random), model.network.state_dict()
    over = model.divisors(batch, draws)
    vlm._plan(config.vlm, model.network.backbone.tower.grids(batch.images), torch.device("cpu"))  # needs real values
    learner.require_room = weights.require_room = lambda *_: None  # nothing is allocated
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        model = replace(model, network=origin.family.blank(config))
        team = Team(torch.device("cpu"))
        taught = learner.Learner(model.network, lambda name: torch.empty(shapes[name].shape), preset, [], recipe, team)
        inputs = tree_map_only(torch.Tensor, mode.from_tensor, (batch, draws, over))
        with Tally() as tally:
            tally.count([*model.network.parameters(), *taught.optimizer.state().values()])
            for _ in range(2):  # the second meets the first one's gradients
                taught.call(model.losses, *inputs)["loss"].sum().backward()
    return tally.peak / 1e9


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(f"{peak(*sys.argv[1:], Path(folder, 'data')):.1f} GB")
