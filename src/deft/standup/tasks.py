"""Where a humanoid lies, on what, and how the robots of a batch differ."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from deft.sim.render import import_mujoco
from deft.standup.scene import CONTROL_SECONDS, Scene

GROUND_FRICTION = 0.8
CONTACT_RATE = 50.0  # rad/s, MuJoCo's default
G1_MASS = 34.0


@dataclass(frozen=True)
class Task:
    part: str = "floor"
    """The part of the terrain whose height or angle varies."""
    extent: tuple[float, float] = (0, 0)
    """In metres or degrees."""
    is_prone: bool = False
    idle_steps: int = 30
    heights: tuple[float, float, float] = (0.45, 0.65, 0.75)
    """Of the pelvis: where rising begins, where standing does, and its target."""


TASKS = {
    "ground": Task(),
    "prone": Task(is_prone=True),
    "platform": Task("block", (0.22, 0.46)),
    "wall": Task("ramp", (14, 84), idle_steps=50, heights=(0.45, 0.65, 0.725)),
    "slope": Task("floor", (1, 15), heights=(0.4, 0.6, 0.7)),
}


@dataclass(frozen=True)
class Worlds:
    """A batch of robots, each with a body and a terrain of its own."""

    scene: Scene
    tasks: list[Task]
    models: list[Any]
    slope: np.ndarray  # [N]: radians by which the floor rises toward -x
    ramp: np.ndarray  # [N]: the same, of the wall
    block: np.ndarray  # [N]: the platform's height
    offset: np.ndarray  # [N, 3]: of the torso's centre of mass
    friction: np.ndarray  # [N]


def draw_worlds(
    scene: Scene,
    tasks: Sequence[Task],
    random: np.random.Generator,
    ground_friction: float = GROUND_FRICTION,
    is_hard: bool = False,
) -> Worlds:
    """With `is_hard`, more of the robots are heavy, or lie near the ends of the other ranges."""
    count, size, mujoco = len(tasks), scene.humanoid.size, import_mujoco("standup")
    extent = random.uniform(*np.transpose([task.extent for task in tasks]))
    slope, ramp, block = (extent * [task.part == part for task in tasks] for part in ("floor", "ramp", "block"))
    offset, friction = random.uniform(-1, 1, (count, 3)), random.uniform(-1, 1, count)
    if is_hard:
        offset, friction = np.sin(np.pi / 2 * offset), np.sin(np.pi / 2 * friction)
    offset *= np.array([0.12, 0.12, 0.06]) * size
    friction = (0.55 + 0.45 * friction + ground_friction) / 2  # as PhysX, which HoST was trained in, joins two
    models = [copy.copy(scene.model) for _ in tasks]
    worlds = Worlds(scene, list(tasks), models, np.radians(slope), np.radians(ramp), block * size, offset, friction)
    data, weight = mujoco.MjData(scene.model), scene.model.body_mass.sum() / G1_MASS
    for i, model in enumerate(models):
        torso, draws = model.body(scene.humanoid.torso), random.random(model.nbody + 1)
        if is_hard:
            draws[[torso.id, -1]] **= 0.35
        heavier = 0.8 + 0.4 * draws[:-1]
        model.body_mass[:] *= heavier
        model.body_inertia[:] *= heavier[:, None]
        torso.mass[:] += (7 * draws[-1] - 2) * weight
        _move_centre(model, torso.id, offset[i])
        model.actuator_biasprm[:, 2] *= random.uniform(0.85, 1.15, model.nu) * random.uniform(0.9, 1.1, model.nu)
        model.geom_friction[:, 0] = friction[i]
        # MuJoCo has no restitution. Contacts with less damping bounce more.
        model.geom_solref[:] = -(CONTACT_RATE**2), -2 * CONTACT_RATE * random.uniform(0.5, 1)
        _place_terrain(model, worlds, i)
        mujoco.mj_setConst(model, data)
    return worlds


def _move_centre(model: Any, body: int, offset: np.ndarray) -> None:
    """MuJoCo keeps a body's bounding boxes about its centre of mass. Moved with it, they would miss contacts."""
    model.body_ipos[body] += offset
    turned = Rotation.from_quat(model.body_iquat[body], scalar_first=True).apply(offset, inverse=True)
    model.bvh_aabb[model.body_bvhadr[body] :][: model.body_bvhnum[body], :3] -= turned
    model.body_sameframe[body] = 0
    model.geom_sameframe[model.geom_bodyid == body] = model.site_sameframe[model.site_bodyid == body] = 0


def _place_terrain(model: Any, worlds: Worlds, i: int) -> None:
    """The pelvis starts over the origin, and the head toward -x."""
    size, floor = worlds.scene.humanoid.size, model.body("floor")
    floor.pos[:], floor.quat[:] = 0, _pitched(worlds.slope[i])
    if angle := worlds.ramp[i]:
        ramp = model.body("ramp")
        ramp.pos[:], ramp.quat[:] = (-0.12 * size * np.tan(angle / 2), 0, 0), _pitched(angle)
    if height := worlds.block[i]:  # its edge is under the thighs
        model.body("block").pos[:] = 0.25 * size - 1, 0, height - 0.5


def lying(worlds: Worlds, random: np.random.Generator) -> np.ndarray:  # -> [N, 7 + J]
    """Poses in the air, from which the robots drop."""
    scene, size = worlds.scene, worlds.scene.humanoid.size
    angles = np.tile(scene.angles("rest"), (len(worlds.tasks), 1))
    angles[np.ix_(worlds.block > 0, np.equal(scene.kinds, "knee"))] = 1
    angles -= worlds.ramp[:, None] * np.equal(scene.kinds, "hip_pitch")
    angles = angles * random.uniform(0.9, 1.1, angles.shape) + random.uniform(-0.1, 0.1, angles.shape)
    pitch = np.where([task.is_prone for task in worlds.tasks], 1, -1) * np.pi / 2 + worlds.slope + worlds.ramp
    height = size * np.where(worlds.ramp + worlds.block > 0, 0.3, 0.5) + worlds.block
    return np.c_[np.zeros((len(angles), 2)), height, _pitched(pitch), within_limits(scene, angles)]


def rising(worlds: Worlds, random: np.random.Generator) -> np.ndarray:  # -> [N, 7 + J]
    """Poses between a crouch and standing, on the feet. Training starts some episodes from them."""
    scene, mujoco = worlds.scene, import_mujoco("standup")
    model, data = scene.model, mujoco.MjData(scene.model)
    mujoco.mj_kinematics(model, data)
    feet = [model.body(name).id for name in scene.humanoid.feet]
    ankle, poses = 0.05 * scene.humanoid.size, []
    for slope, is_clear in zip(worlds.slope, worlds.ramp + worlds.block == 0, strict=True):
        depth, wobble = random.uniform() ** 0.5, random.normal(0, 0.15, model.nu)
        wobble = (wobble + wobble[scene.opposite] * scene.flip) * np.where(np.isnan(scene.values("target")), 0.5, 2)
        angles = depth * (scene.pose("crouch") + wobble) + (1 - depth) * scene.pose("target")
        data.qpos[:] = 0, 0, 0, 1, 0, 0, 0, *within_limits(scene, angles)
        mujoco.mj_kinematics(model, data)
        data.qpos[3:7] = _pitched(slope + np.arctan2(*data.xmat[feet].mean(0)[[6, 8]]))  # the soles lie flat
        mujoco.mj_kinematics(model, data)
        data.qpos[:3] = np.array([0 if is_clear else 0.5 * scene.humanoid.size, 0, ankle]) - data.xpos[feet].mean(0)
        poses.append(data.qpos.copy())
    return np.array(poses)


def within_limits(scene: Scene, angles: np.ndarray) -> np.ndarray:
    return np.where(scene.model.jnt_limited[1:], angles.clip(*scene.model.jnt_range[1:].T), angles)


def steps_in(seconds: float) -> int:
    return round(seconds / CONTROL_SECONDS)


def _pitched(angle: np.ndarray) -> np.ndarray:  # [...] -> [..., 4]
    return np.stack([np.cos(angle / 2), 0 * angle, np.sin(angle / 2), 0 * angle], -1)
