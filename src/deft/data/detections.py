"""A COCO detection file, as questions whose answers are the middles of boxes."""

import json
from collections import defaultdict
from typing import Any

import numpy as np

from deft.data.questions import Question, Questions
from deft.files import reading
from deft.robot.images import PictureRule


class Detections(Questions):
    """One for each picture and category. Pictures are named from the file's folder."""

    PLACE = "annotations"

    @property
    def texts(self) -> list[str]:
        return sorted({entry.question for entry in self._entries})

    def take(self, rows: np.ndarray, rule: PictureRule) -> tuple[np.ndarray, list[str], list[Any]]:
        """The middles are [n, 2]: rows and columns, from 0 to 1."""
        pictures, phrases, middles = super().take(rows, rule)
        return pictures, phrases, [np.array(json.loads(text), np.float32) for text in middles]

    def _load(self, text: str) -> dict[int, Question]:
        with reading(self.path, ArithmeticError):
            content, groups = json.loads(text), defaultdict(list)
            images, names = ({each["id"]: each for each in content[kind]} for kind in ("images", "categories"))
            for number, each in enumerate(content["annotations"], 1):
                (left, top, width, height), image = each["bbox"], images[each["image_id"]]
                if not each.get("iscrowd"):
                    middle = (top + height / 2) / image["height"], (left + width / 2) / image["width"]
                    groups[image["file_name"], names[each["category_id"]]["name"]].append((number, middle))
            return {
                found[0][0]: self._checked(
                    Question(file, name, json.dumps([middle for _, middle in found], allow_nan=False)),
                    f"{self.path}, annotation {found[0][0]}",
                )
                for (file, name), found in groups.items()
            }
