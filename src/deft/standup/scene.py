"""A humanoid's MJCF as a MuJoCo model with motors, sensors and a terrain."""

import fnmatch
import functools
from dataclasses import dataclass
from typing import Any, Literal
from xml.etree import ElementTree as ET

import numpy as np

from deft.errors import require
from deft.files import reading
from deft.sim.render import import_mujoco
from deft.standup.humanoid import Humanoid

Detail = Literal["simple", "full", "drawn"]
CONTROL_SECONDS = 0.02
PHYSICS_STEPS = {"simple": 2, "full": 4, "drawn": 4}
TERRAIN = "floor", "ramp", "block"
FAR_BELOW = -10.0
AXIAL = np.array([-1, 1, -1])  # what a left-right mirror does to an axis of rotation


@dataclass(frozen=True)
class Scene:
    """Arrays over joints follow the MJCF's order, as do the motors."""

    humanoid: Humanoid
    model: Any
    kinds: list[str]
    """Each joint's key in `humanoid.joints`."""
    opposite: np.ndarray  # [J]: the same joint on the other side
    flip: np.ndarray  # [J]: -1 where the mirror image of an angle is its negative
    is_right: np.ndarray  # [J]

    @property
    def names(self) -> list[str]:
        return [self.model.joint(i).name for i in range(1, self.model.njnt)]

    def values(self, name: str) -> np.ndarray:  # -> [J, ...], with NaN for None
        return np.array([getattr(self.humanoid.joints[kind], name) for kind in self.kinds], float)

    def angles(self, name: str) -> np.ndarray:
        """`values`, with those of the right side mirrored."""
        return (self.values(name).T * np.where(self.is_right, self.flip, 1)).T

    def pose(self, name: Literal["crouch", "target"]) -> np.ndarray:
        return np.where(np.isnan(self.angles(name)), self.angles("rest"), self.angles(name))


def build_scene(humanoid: Humanoid, detail: Detail, parts: tuple[str, ...] = TERRAIN, forces: bool = True) -> Scene:
    """Only the terrain's `parts` are there, and the feet sense `forces` only if asked to: both cost time."""
    mujoco = import_mujoco("standup")
    with reading(humanoid.path):
        root = ET.fromstring(_flattened(str(humanoid.path)))
        kinds = _keep_joints(root, humanoid)
        _set_options(root, humanoid, detail)
        _add_motors(root, humanoid, kinds)
        _add_sensors(root, humanoid, forces)
        _add_terrain(root, parts, detail == "drawn")
        model = mujoco.MjModel.from_xml_string(ET.tostring(root, "unicode"))
    data, order = mujoco.MjData(model), list(kinds.values())
    mujoco.mj_forward(model, data)
    sides = [[j for j, other in enumerate(order) if other == kind] for kind in order]
    opposite = np.array([sum(pair) - i if len(pair) == 2 else i for i, pair in enumerate(sides)])
    axes, across = data.xaxis[1:], data.xanchor[1:, 1]
    flip = (axes * AXIAL * axes[opposite]).sum(1)
    require(np.abs(flip).min() > 0.95, f"The joint {list(kinds)[np.abs(flip).argmin()]} has no mirror image.")
    return Scene(humanoid, model, order, opposite, np.sign(flip), across < across[opposite])


@functools.cache
def _flattened(path: str) -> str:
    """With its includes resolved, and its angles in radians."""
    spec = import_mujoco("standup").MjSpec.from_file(path)
    spec.compile()
    return spec.to_xml()


def _keep_joints(root: ET.Element, humanoid: Humanoid) -> dict[str, str]:
    """Returns the kind of each, in order."""
    kinds, free = {}, []
    for body in root.iter("body"):
        free += body.findall("freejoint") + body.findall("joint[@type='free']")
        for joint in (joint for joint in body.findall("joint") if joint not in free):
            name = joint.get("name", "")
            if kind := next((k for k, j in humanoid.joints.items() if fnmatch.fnmatchcase(name, j.name)), None):
                kinds[name] = kind
            else:
                body.remove(joint)
    require(len(free) == 1, f"{humanoid.path} should have one free joint, on the pelvis, and has {len(free)}.")
    for kind, spec in humanoid.joints.items():
        count = list(kinds.values()).count(kind)
        require(count in (1, 2), f"{spec.name!r} should name one joint or two in {humanoid.path}, and names {count}.")
    for joint in root.iter("joint"):
        if joint.get("name") in kinds:
            joint.set("armature", str(humanoid.armature))
    return kinds


def _set_options(root: ET.Element, humanoid: Humanoid, detail: Detail) -> None:
    for child in list(root):
        if child.tag in ("actuator", "sensor", "keyframe", "option", "size"):
            root.remove(child)
    step = str(CONTROL_SECONDS / PHYSICS_STEPS[detail])
    rough = {"solver": "PGS", "iterations": "8"} if detail == "simple" else {}  # a third quicker, and as true
    ET.SubElement(root, "option", rough, timestep=step, integrator="implicitfast")
    deepest = "20" if detail == "simple" else "32"  # MJX solves for a fixed number of contacts
    ET.SubElement(ET.SubElement(root, "custom"), "numeric", name="max_contact_points", data=deepest)
    compiler = root.findall("compiler")[0]
    compiler.set("discardvisual", str(detail != "drawn").lower())
    for folder in ("meshdir", "texturedir"):
        compiler.set(folder, str(humanoid.path.parent / compiler.get(folder, "")))
    for body in root.iter("body") if detail == "simple" else ():
        for geom in body.findall("geom"):
            if any(fnmatch.fnmatchcase(geom.get("name", ""), shape) for shape in humanoid.minor_shapes):
                geom.attrib |= {"contype": "0", "conaffinity": "0"}
            geom.set("condim", "1")  # against itself alone, as the terrain has priority


def _add_motors(root: ET.Element, humanoid: Humanoid, kinds: dict[str, str]) -> None:
    """A motor's torque is its control less `kd` times its speed, which MuJoCo integrates implicitly."""
    motors = ET.SubElement(root, "actuator")
    for name, kind in kinds.items():
        joint = humanoid.joints[kind]
        law = {"gainprm": "1", "biastype": "affine", "biasprm": f"0 0 {-joint.kd}", "gear": "1", "ctrllimited": "false"}
        ET.SubElement(motors, "general", law, joint=name, forcerange=f"{-joint.torque} {joint.torque}")


def _add_sensors(root: ET.Element, humanoid: Humanoid, forces: bool) -> None:
    """Three numbers each, in the order in which `Insight.read` takes them apart."""
    bodies, sensors = {body.get("name"): body for body in root.iter("body")}, ET.SubElement(root, "sensor")
    for i, name in enumerate((humanoid.torso, *humanoid.hips, *humanoid.knees, *humanoid.feet)):
        require(name in bodies, f"{humanoid.path} has no body {name!r}.")
        ET.SubElement(bodies[name], "site", name=f"deft_{i}", pos=f"0 0 {0 if i else humanoid.head}", group="5")
        ET.SubElement(sensors, "framepos", objtype="site", objname=f"deft_{i}")
    for foot in ("deft_5", "deft_6"):
        for axis in "xyz":
            ET.SubElement(sensors, f"frame{axis}axis", objtype="site", objname=foot)
    for foot in ("deft_5", "deft_6") if forces else ():
        ET.SubElement(sensors, "force", site=foot)


def _add_terrain(root: ET.Element, parts: tuple[str, ...], is_drawn: bool) -> None:
    """Each environment moves the parts that it needs into place."""
    world = root.findall("worldbody")[0]
    for geom in world.findall("geom"):
        world.remove(geom)
    solid = {"priority": "1", "contype": "1", "conaffinity": "1", "condim": "3", "group": "0", "rgba": ".6 .66 .74 1"}
    for part in parts:
        shape = {"type": "box", "size": "1 1 .5"} if part == "block" else {"type": "plane", "size": "3 3 1"}
        # A body of its own, as MuJoCo prunes a body's collisions by where its shapes were when it was compiled.
        body = ET.SubElement(world, "body", name=part, pos=f"0 0 {FAR_BELOW}")
        ET.SubElement(body, "geom", solid | shape, name=part, mass="0")
    if is_drawn:
        assets = ET.SubElement(root, "asset")
        tiles = {"type": "2d", "builtin": "checker", "width": "64", "height": "64", "rgb2": ".85 .85 .85"}
        ET.SubElement(assets, "texture", tiles, name="deft_tiles", rgb1="1 1 1")
        ET.SubElement(assets, "material", name="deft_tiles", texture="deft_tiles", texrepeat="50 50")
        world.findall("body[@name='floor']/geom")[0].attrib |= {"material": "deft_tiles", "size": "25 25 1"}
        ET.SubElement(world, "light", pos="2 -2 4", dir="-.5 .5 -1", directional="true", diffuse=".5 .5 .5")
