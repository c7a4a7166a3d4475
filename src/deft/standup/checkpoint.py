"""A stand-up policy as one safetensors file, with its humanoid and its critics."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from deft.errors import require
from deft.files import parse, reading, replaced_file
from deft.standup.humanoid import Humanoid, read_humanoid
from deft.standup.networks import Actor, Critics
from deft.standup.rewards import GROUPS
from deft.standup.scene import Scene, build_scene
from deft.standup.senses import joint_mirror

FORMAT = 1
FILE = "standup.safetensors"
SHIPPED = Path(__file__).with_name("g1.safetensors")
MAX_WIDTH, REFINED_WIDTH = 4096, 256


@dataclass(frozen=True)
class Description:
    humanoid: Humanoid
    joints: tuple[str, ...]
    critics: int = len(GROUPS)
    actor_widths: tuple[int, ...] = (128, 128)
    critic_widths: tuple[int, ...] = (128, 64)
    steps: int = 0
    """Control steps that it has learned from, in all its runs."""

    def __post_init__(self) -> None:
        widths = self.actor_widths + self.critic_widths
        require(
            self.critics in (1, len(GROUPS)) and len(widths) <= 16 and all(0 < width <= MAX_WIDTH for width in widths),
            f"A policy has 1 or {len(GROUPS)} critics, and at most 16 layers of 1 to {MAX_WIDTH} units.",
        )


class Controller(nn.Module):
    def __init__(self, scene: Scene, description: Description) -> None:
        super().__init__()
        self.scene, self.description, joints = scene, description, joint_mirror(scene)
        self.actor = Actor(scene, description.actor_widths)
        self.critics = Critics(joints, description.critic_widths, description.critics)

    def widened(self) -> "Controller":
        """With the same actions. The actor's first layer gains units, in both its halves, that nothing reads yet."""
        (old, *others), state = self.description.actor_widths, self.state_dict()
        width = max(old, REFINED_WIDTH)
        wider = Controller(self.scene, replace(self.description, actor_widths=(width, *others)))
        kept = torch.cat([torch.arange(old // 2), width // 2 + torch.arange(old // 2), torch.tensor([width])])
        into, out = "actor.layers.0.weight", "actor.layers.1.weight"
        state[into] = wider.state_dict()[into].index_copy(0, kept[:-1], state[into])
        state[out] = torch.zeros_like(wider.state_dict()[out]).index_copy(1, kept, state[out])
        wider.load_state_dict(state)
        return wider

    def save(self, folder: Path, more_steps: int) -> None:
        description = replace(self.description, steps=self.description.steps + more_steps)
        with replaced_file(folder / FILE) as draft:
            save_file(self.state_dict(), draft, {"deft-standup": str(FORMAT), "about": json.dumps(asdict(description))})


def new_controller(robot: str | Path | None, critics: int) -> Controller:
    scene = build_scene(read_humanoid(robot), "full")
    return Controller(scene, Description(scene.humanoid, tuple(scene.names), critics))


def load_controller(source: str | Path | None, robot: str | Path | None = None) -> Controller:
    """From a run's folder or its file. `g1`, the default, is the one that comes with Deft."""
    path = SHIPPED if source in (None, "g1") else Path(str(source)).expanduser()
    path = path / FILE if path.is_dir() else path
    with reading(path, SafetensorError, RuntimeError), safe_open(path, "pt") as file:
        header = file.metadata() or {}
        require("deft-standup" in header, f"{path} is not a policy from `deft standup train`.")
        require(header["deft-standup"] == str(FORMAT), f"{path} is from a newer Deft. Upgrade to open it.")
        description = parse(Description, json.loads(header["about"]), path)
        description = replace(description, humanoid=read_humanoid(robot)) if robot else description
        scene = build_scene(description.humanoid, "full")
        require(
            tuple(scene.names) == description.joints,
            f"{path} drives the joints {list(description.joints)}, and the robot has {scene.names}.",
        )
        controller = Controller(scene, description)
        controller.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    require(all(x.isfinite().all() for x in controller.parameters()), f"{path} holds weights that are not finite.")
    return controller
