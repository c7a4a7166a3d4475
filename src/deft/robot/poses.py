"""Offsets between a target and the state, for joint vectors and for poses."""

import numpy as np

from deft.robot.robot import ActionGroup


def to_offset(group: ActionGroup, target: np.ndarray, state: np.ndarray) -> np.ndarray:
    """`target` [..., H, d] as seen from `state` [..., 1, d]."""
    if group.rotation is None:
        return target - state
    return _to_vector(np.linalg.inv(_to_matrix(state)) @ _to_matrix(target), group.rotation)


def from_offset(group: ActionGroup, offset: np.ndarray, state: np.ndarray) -> np.ndarray:
    if group.rotation is None:
        return state + offset
    return _to_vector(_to_matrix(state) @ _to_matrix(offset), group.rotation)


def _to_matrix(pose: np.ndarray) -> np.ndarray:  # [..., 6 or 9] -> [..., 4, 4]
    from scipy.spatial.transform import Rotation

    matrix = np.zeros((*pose.shape[:-1], 4, 4))
    matrix[..., :3, 3], matrix[..., 3, 3] = pose[..., :3], 1
    if pose.shape[-1] == 6:
        turn = Rotation.from_rotvec(pose[..., 3:].reshape(-1, 3).astype(float))
        matrix[..., :3, :3] = turn.as_matrix().reshape(*pose.shape[:-1], 3, 3)
        return matrix
    # The six numbers are the matrix's first two rows. A network's are not orthonormal.
    first = _unit(pose[..., 3:6])
    second = _unit(pose[..., 6:] - first * (first * pose[..., 6:]).sum(-1, keepdims=True))
    matrix[..., :3, :3] = np.stack([first, second, np.cross(first, second)], -2)
    return matrix


def _to_vector(matrix: np.ndarray, rotation: str) -> np.ndarray:  # [..., 4, 4] -> [..., 6 or 9]
    from scipy.spatial.transform import Rotation

    if rotation == "rot6d":
        turn = matrix[..., :2, :3]
    else:
        turn = Rotation.from_matrix(matrix[..., :3, :3].reshape(-1, 3, 3)).as_rotvec()
    return np.concatenate([matrix[..., :3, 3], turn.reshape(*matrix.shape[:-2], -1)], -1)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector, axis=-1, keepdims=True)
