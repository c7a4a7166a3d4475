"""The map from above, for people and for the model; and a video's frames."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from deft.navigation.frames import direction
from deft.navigation.goals import Frontier
from deft.navigation.maps import SURE, SharedMap, spread

SIDE = 600
RED, BLACK, WHITE, GREY, MAGENTA = (225, 30, 30), (0, 0, 0), (255, 255, 255), (205, 205, 205), (230, 0, 230)
ROBOTS = (37, 99, 200), (0, 150, 70), (230, 120, 0), (120, 60, 190)
LINE = 22  # pixels


def draw_map(
    shared: SharedMap,
    robots: Mapping[int, tuple[np.ndarray, np.ndarray | None]],
    frontiers: Sequence[Frontier] = (),
    is_question: bool = False,
) -> np.ndarray:
    """Each robot, by its number, is its pose and its goal. A question numbers the frontiers, and shows no goals."""
    patch = shared.known
    crop, scale = patch.within(shared.whole), SIDE / max(patch.shape)
    view = np.where(shared.colours[crop].any(-1, keepdims=True), shared.colours[crop], np.array(GREY, np.uint8))
    view = np.where(shared.solid[crop][..., None] > 0, view // 2, view // 2 + 110)
    view[~shared.explored[crop]] = WHITE
    for evidence in shared.things.values():
        view[evidence[crop] >= SURE] = MAGENTA
    margin = (SIDE - scale * np.array(patch.shape[::-1])) / 2 + scale / 2
    warp = np.array([[scale, 0, margin[0]], [0, -scale, SIDE - margin[1]]])
    canvas = cv2.warpAffine(view, warp, (SIDE, SIDE), flags=cv2.INTER_NEAREST, borderValue=WHITE)

    def pixel(point: np.ndarray) -> list[int]:
        return (warp @ [*patch.place(point), 1]).astype(int).tolist()

    for point in (point for frontier in frontiers for point in frontier.points):
        cv2.circle(canvas, pixel(point), 2 + is_question, RED, -1)
    for i, frontier in enumerate(frontiers if is_question else ()):
        _write(canvas, str(i), pixel(frontier.goal), BLACK, 1)
    for name, evidence in shared.things.items():
        count, _, _, middles = cv2.connectedComponentsWithStats(spread(evidence[crop] >= SURE, 7).view(np.uint8))
        for middle in middles[1:count]:
            _write(canvas, name, (warp @ [*middle, 1]).astype(int).tolist(), MAGENTA)
    for i, (pose, goal) in robots.items():
        colour, here = ROBOTS[i % len(ROBOTS)], pixel(pose[:2])
        if goal is not None and not is_question:
            cv2.line(canvas, here, pixel(goal), colour, 1, cv2.LINE_AA)
        cv2.circle(canvas, here, 7, colour, -1, cv2.LINE_AA)
        cv2.line(canvas, here, pixel(pose[:2] + 0.5 * direction(pose[2])), colour, 3, cv2.LINE_AA)
        _write(canvas, f"R{i}", [here[0] + 9, here[1] - 9], colour)
    return canvas


def draw_scene(top: np.ndarray, cameras: Sequence[np.ndarray | None], lines: Sequence[str]) -> np.ndarray:
    """The cameras beside the map. The first line is a title, and each further one a robot's."""
    columns = 1 + (len(cameras) > 2) + (len(cameras) > 6)
    height = SIDE // max(2, -(-len(cameras) // columns)) // 6 * 6
    width = height * 4 // 3
    canvas = np.full((SIDE + LINE * (len(lines) + 1), columns * width + SIDE, 3), 255, np.uint8)
    canvas[:SIDE, columns * width :] = top
    for i, picture in enumerate(cameras):
        y, x = i // columns * height, i % columns * width
        canvas[y : y + height - 2, x : x + width - 2] = (
            GREY if picture is None else cv2.resize(picture, (width - 2, height - 2))
        )
        _write(canvas, f"R{i}", [x + 6, y + LINE], ROBOTS[i % len(ROBOTS)])
    for i, line in enumerate(lines):
        _write(canvas, line, [8, SIDE + LINE * (i + 1)], ROBOTS[(i - 1) % len(ROBOTS)] if i else BLACK)
    return canvas


def _write(canvas: np.ndarray, text: str, at: list[int], colour: tuple[int, int, int], size: float = 0.55) -> None:
    for x, y, ink in ((-1, -1, WHITE), (1, 1, WHITE), (-1, 1, WHITE), (1, -1, WHITE), (0, 0, colour)):
        cv2.putText(
            canvas, text, (at[0] + x, at[1] + y), cv2.FONT_HERSHEY_SIMPLEX, size, ink, round(2 * size), cv2.LINE_AA
        )
