"""What Deft must be told about a humanoid beyond its MJCF, in which it stands facing +x with every angle at 0."""

import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path

from deft.errors import DeftError, require
from deft.files import parse, read_toml

G1 = Path(__file__).with_name("g1.toml")
G1_PELVIS = 0.75


@dataclass(frozen=True)
class Joint:
    """One joint, or a left and a right one. Angles are the left one's, in radians."""

    name: str
    """In the MJCF. A `*` stands for whatever tells the two sides apart."""
    kp: float
    kd: float
    torque: float
    speed: float
    rest: float = 0
    """When it lies at the start. For a leg, also when it stands."""
    crouch: float | None = None
    target: float | None = None
    """When it stands. Only the upper body has one."""
    comfort: tuple[float, float] = (-100, 100)
    together: float = 100
    """How far both sides may be from 0 at once."""
    penalty: float = 10
    """For leaving `comfort`, or passing `together`."""

    def __post_init__(self) -> None:
        require(
            min(self.kp, self.kd, self.torque, self.speed) > 0,
            f"{self.name} needs a positive kp, kd, torque and speed.",
        )


@dataclass(frozen=True)
class Humanoid:
    """Pairs of bodies are the left, then the right. Lengths are in metres."""

    mjcf: str
    pelvis_height: float
    """Standing, with knees a little bent."""
    torso: str
    head: float
    """Above the torso's origin."""
    hips: tuple[str, str]
    knees: tuple[str, str]
    feet: tuple[str, str]
    joints: dict[str, Joint]
    """Any others are welded."""
    package: str | None = None
    """The Python package that `mjcf` is a path in."""
    armature: float = 0.01
    minor_shapes: tuple[str, ...] = ()
    """Patterns of collision shapes that most of training does without."""

    def __post_init__(self) -> None:
        require({"hip_pitch", "knee"} <= set(self.joints), "Two of the joints must be called hip_pitch and knee.")
        require(min(self.pelvis_height, self.head) > 0, "pelvis_height and head must be positive.")

    @property
    def size(self) -> float:
        """The lengths in rewards and terrains are the G1's times this."""
        return self.pelvis_height / G1_PELVIS

    @property
    def path(self) -> Path:
        if self.package is None:
            return Path(self.mjcf)
        # Only its files are needed. Importing it would start Warp, and finding a dotted name imports its parent.
        found = importlib.util.find_spec(self.package) if self.package.isidentifier() else None
        if not found or not found.origin:
            raise DeftError(f"The robot's model is in {self.package}. Run: pip install --no-deps {self.package}")
        return Path(found.origin).parent / self.mjcf


def read_humanoid(path: str | Path | None) -> Humanoid:
    """By default the G1."""
    path = Path(path or G1).expanduser()
    humanoid = parse(Humanoid, read_toml(path), path)
    return humanoid if humanoid.package else replace(humanoid, mjcf=str((path.parent / humanoid.mjcf).resolve()))
