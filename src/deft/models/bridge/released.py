"""BridgeVLA as its authors store it: pre-trained on boxes as safetensors, or tuned on RLBench as `model_N.pth`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from deft.errors import require
from deft.models.bridge.family import BRIDGE, on_vlm
from deft.models.bridge.network import BridgeConfig
from deft.models.pi.released import paligemma_sizes, paligemma_tokenizer
from deft.models.stored import Stored
from deft.nn import hub
from deft.nn.weights import TensorFiles
from deft.robot.cloud import Workspace
from deft.robot.depth import DepthRule
from deft.robot.driver import Driver
from deft.robot.robot import ActionGroup, Camera, Depth, Group, Robot
from deft.robot.scaling import Scale, Scaling

TUNED = "model_*.pth"
RLBENCH = Robot(
    "rlbench",
    tuple(Camera(name, (128, 128), depth=Depth()) for name in ("front", "left_shoulder", "right_shoulder", "wrist")),
    (Group("pose", 7), Group("open", 1)),
    (ActionGroup("pose", 7, rotation="xyzw"), ActionGroup("open", 1)),
    fps=20,
)
ON_RLBENCH = {
    "images": DepthRule(128),
    "horizon": 32,
    "workspace": Workspace((-0.3, -0.5, 0.6), (0.7, 0.5, 1.6)),
    "driver": Driver(0.2, 1.0, ("open", 0), (0, 1)),  # Deft's own; its authors use RLBench's planner
}
HEADS = hub.leaves(upsampler="up0", flags="feat_fc_ex_rot", norm="feat_fc_init_bn")
HEADS += hub.leaves(angles__0="feat_fc_x", angles__1="feat_fc_y", angles__2="feat_fc_z")


class StoredBridge(Stored):
    family = BRIDGE
    unused = r"lm_head|num_batches_tracked|div_term"

    def __init__(self, folder: Path) -> None:
        tuned = sorted(folder.glob(TUNED))
        require(len(tuned) < 2, f"{folder} holds several epochs. Keep one {TUNED} in the folder that you give.")
        self.folder, self.files = folder, TensorFiles(folder, has_safetensors=not tuned)
        self.tokenizer = paligemma_tokenizer(folder)
        if tuned:
            self.files.add_pickled(tuned[0], entry="model_state")
        self.robots, self.provides = (["rlbench"], "") if tuned else ([], r"(backbone|upsampler)\.")
        top = next(name.partition("up0.")[0] for name in [*self.files, "up0."] if "up0." in name)
        gemma = next(
            name.partition("vision_tower.")[0] for name in [*self.files, "vision_tower."] if "vision_tower." in name
        )
        text = f"{gemma}language_model." + "model." * any(".language_model.model." in f".{name}" for name in self.files)
        self._names = [*hub.backbone(gemma, hub.paligemma_tower(self.files), text, ""), ("", top, HEADS)]
        vlm = paligemma_sizes(self.files, self._names)
        self._config = on_vlm(
            replace(vlm, template=replace(vlm.template, after_prompt=tuple(self.tokenizer.encode("\n").ids)))
        )

    def config(self, robot: str | None) -> BridgeConfig:
        return replace(self._config, **ON_RLBENCH) if robot else self._config  # type: ignore[arg-type]

    def scaling(self, robot: str) -> Scaling:
        scales = {group.name: Scale.between(np.zeros(group.width), np.ones(group.width)) for group in RLBENCH.state}
        return Scaling(RLBENCH, scales, scales)

    def read(self, name: str, robot: str | None) -> Tensor:
        return hub.read_backbone(self.files, name, self._names, self._config.vlm)
