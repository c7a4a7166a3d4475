"""RDT's 128 slots, each of which means one physical quantity on every robot, filled from a `Robot`."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from deft.errors import DeftError, require
from deft.robot.robot import Group, Robot

SLOTS = 128
LEFT = 50  # the left arm's slots follow the right's, or the only arm's, by this many
# The first slot of positions, the first of velocities, and how many there are.
KINDS = {
    "joints": (0, 15, 10),
    "gripper": (10, 25, 5),
    "position": (30, 39, 3),
    "rotation": (33, 42, 6),
    "base": (None, 100, 3),
}
# Tried in order, on a number's label and then on its group's name.
WORDS = {
    "gripper": r"grip|finger|opening|jaw",
    "joints": r"joint|shoulder|elbow|wrist|waist|forearm|motor|\bj\d",
    "base": r"\b(base|wheel|chassis)|^(x|y|theta) vel$",
    "turn": r"roll|pitch|yaw|quat|\brot|\bori|axis angle|\b(r|q)[xyzw]\b",
    "position": r"\bd?[xyz]\b",
}


def slots_of(groups: Sequence[Group], poses: Mapping[str, str], robot: str) -> list[int]:
    """For each number as it is learned. `poses` gives the rotation form of groups that are one; they become 6D."""
    taken, slots = Counter[tuple[str, bool, bool]](), []
    for group in groups:
        is_delta, form = getattr(group, "delta", False), poses.get(group.name)
        is_turn = not form or not is_delta or form in ("rotvec", "rpy")
        require(is_turn, f"RDT takes a step of rotation as rotvec or rpy, and {group.name!r} of {robot!r} is {form}.")
        labels = [_plain(label) for label in group.labels or [""] * group.width]
        kinds = (
            ["position"] * 3 + ["rotation"] * (3 if is_delta else 6)
            if form
            else [_kind(group, x, robot) for x in labels]
        )
        for kind, label in zip(kinds, itertools.chain(labels, itertools.repeat(labels[0])), strict=False):
            is_left = kind != "base" and bool(re.search(r"\bleft\b", f"{_plain(group.name)} {label}"))
            is_velocity = is_delta or kind == "base" or bool(re.search(r"\bvel", f"{_plain(group.name)} {label}"))
            place, room = taken[key := (kind, is_left, is_velocity)], KINDS[kind][2]
            require(
                place < room, f"RDT has {room} slots for one side's {kind}, and {group.name!r} of {robot!r} needs more."
            )
            taken[key] += 1
            slots.append((KINDS[kind][is_velocity] or 0) + LEFT * is_left + place)
    return slots


def action_poses(robot: Robot) -> dict[str, str]:
    return {group.name: group.rotation for group in robot.action if group.rotation}


def state_poses(robot: Robot) -> dict[str, str]:
    """A state has no rotation form of its own. It takes that of the targets whose present value it is."""
    return {name: group.rotation for group in robot.action if group.rotation and (name := robot.position_of(group))}


def camera_order(robot: Robot, count: int) -> tuple[int | None, ...]:
    """The released order is exterior, right wrist, left wrist. A camera whose place is taken gets a free one."""
    require(
        len(robot.cameras) <= count, f"This RDT takes {count} cameras, and {robot.name!r} has {len(robot.cameras)}."
    )
    names, order = list(map(_plain, robot.camera_names)), dict[int, int]()
    for i, name in enumerate(names):
        order.setdefault(min(count - 1, (1 + ("left" in name)) * bool(re.search("wrist|hand|grip", name))), i)
    others = (i for i in range(len(names)) if i not in order.values())
    return tuple(order[place] if place in order else next(others, None) for place in range(count))


def _kind(group: Group, label: str, robot: str) -> str:
    name = _plain(group.name)
    kind, whole = (next((k for k, words in WORDS.items() if re.search(words, text)), None) for text in (label, name))
    if not kind or (kind in ("turn", "position") and whole in ("base", "joints")):  # a joint may be called "yaw"
        kind = whole
    if not kind and re.search(r"\barm\b", name):
        kind = "joints"
    if not kind and re.search(r"\b(hand|eef|ee|tcp|effector)\b", name) and group.width == 3:
        kind = "position"
    if kind is None or kind == "turn":
        what = (
            "looks like a rotation, so give its pose a `rotation`" if kind else "could be anything, so name its group"
        )
        raise DeftError(
            f"RDT needs to know what each number means. {label or group.name!r} of {robot!r} {what} in a robot file: "
            "joints, gripper, eef or base, with left_ before it on a second arm."
        )
    return kind


def _plain(name: str) -> str:
    return " ".join(re.split(r"[\W_]+", name.lower()))
