"""Between an action group as a robot takes it and as a model learns it: offsets from the state, and rotation forms."""

import numpy as np

from deft.errors import require
from deft.robot.robot import ActionGroup


def to_learned(group: ActionGroup, target: np.ndarray, state: np.ndarray | None, six_d: bool) -> np.ndarray:
    """`target` [..., d], as seen from `state` if the group is relative, and with a 6D rotation if asked."""
    if group.rotation is None or (state is None and not six_d):
        return target if state is None else target - state
    pose = to_matrix(target, group.rotation)
    if state is not None:
        pose = np.linalg.inv(to_matrix(state, group.rotation)) @ pose
    return to_vector(pose, "rot6d" if six_d else group.rotation)


def from_learned(group: ActionGroup, learned: np.ndarray, state: np.ndarray | None, six_d: bool) -> np.ndarray:
    if group.rotation is None or (state is None and not six_d):
        return learned if state is None else state + learned
    pose = to_matrix(learned, "rot6d" if six_d else group.rotation)
    return to_vector(pose if state is None else to_matrix(state, group.rotation) @ pose, group.rotation)


def to_six_d(pose: np.ndarray, form: str) -> np.ndarray:  # [..., 3 + rotation] -> [..., 9]
    return to_vector(to_matrix(pose, form), "rot6d")


def swap_6d(pose: np.ndarray) -> np.ndarray:  # [..., 9]
    """Between a rotation matrix's first two rows and its first two columns, either way."""
    columns = to_matrix(pose, "rot6d")[..., :3, :2].swapaxes(-1, -2)
    return np.concatenate([pose[..., :3], columns.reshape(*pose.shape[:-1], 6)], -1)


def to_matrix(pose: np.ndarray, form: str) -> np.ndarray:  # [..., 3 + rotation] -> [..., 4, 4]
    from scipy.spatial.transform import Rotation

    turn = pose[..., 3:].reshape(-1, pose.shape[-1] - 3).astype(float)
    if form == "rot6d":  # the matrix's first two rows; a network's are not orthonormal
        first = _unit(turn[:, :3])
        second = _unit(turn[:, 3:] - first * (first * turn[:, 3:]).sum(-1, keepdims=True))
        turn = np.stack([first, second, np.cross(first, second)], -2)
    elif form in ("xyzw", "wxyz"):
        require(turn.any(1).all(), "A quaternion is all zeros, which is no rotation.")
        turn = Rotation.from_quat(turn, scalar_first=form == "wxyz").as_matrix()
    else:
        turn = (Rotation.from_rotvec(turn) if form == "rotvec" else Rotation.from_euler("xyz", turn)).as_matrix()
    matrix = np.zeros((*pose.shape[:-1], 4, 4))
    matrix[..., :3, :3], matrix[..., :3, 3], matrix[..., 3, 3] = turn.reshape(*pose.shape[:-1], 3, 3), pose[..., :3], 1
    return matrix


def to_vector(matrix: np.ndarray, form: str) -> np.ndarray:  # [..., 4, 4] -> [..., 3 + rotation]
    from scipy.spatial.transform import Rotation

    if form == "rot6d":
        turn = matrix[..., :2, :3]
    else:
        rotation = Rotation.from_matrix(matrix[..., :3, :3].reshape(-1, 3, 3))
        if form in ("xyzw", "wxyz"):
            turn = rotation.as_quat(canonical=True, scalar_first=form == "wxyz")
        else:
            turn = rotation.as_rotvec() if form == "rotvec" else rotation.as_euler("xyz")
    return np.concatenate([matrix[..., :3, 3], turn.reshape(*matrix.shape[:-2], -1)], -1)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector, axis=-1, keepdims=True)
