"""Whether an RT-2 on SmolVLM2 still answers questions: python -m benchmarks.cotraining DIR

It is tuned on a robot alone, and on the robot with questions about drawn shapes. Each is then asked about other
drawings, and about facts that no training question touches. An answer counts if it holds the right word.
"""

import functools
import json
import re
import sys
from pathlib import Path

import cv2
import numpy as np
import torch

import deft
from deft.data.questions import Questions
from deft.evaluate.intervals import wilson
from deft.runtime.graphs import eagerly
from deft.train.run import read_record

SIDE = 128
COLOURS = {
    "red": (220, 20, 20),
    "green": (20, 170, 20),
    "blue": (20, 40, 220),
    "yellow": (240, 230, 20),
    "black": (0, 0, 0),
}
CAPITALS = {
    "France": "Paris",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Spain": "Madrid",
    "Germany": "Berlin",
    "Egypt": "Cairo",
}
CAPITALS |= {"Russia": "Moscow", "China": "Beijing", "Greece": "Athens", "England": "London", "Peru": "Lima"}
CAPITALS |= {"Austria": "Vienna", "Poland": "Warsaw", "Portugal": "Lisbon", "Ireland": "Dublin", "Norway": "Oslo"}
SETTINGS = {"steps": 50, "batch_size": 4, "picture_side": SIDE, "holdout": 0, "tuned_layers": 30, "learning_rate": 1e-4}


def write_questions(folder: Path, name: str, count: int, seed: int) -> Path:
    random, lines = np.random.default_rng(seed), []
    for i in range(count):
        picture, colour = np.full((SIDE, SIDE, 3), random.integers(215, 256), np.uint8), random.choice(list(COLOURS))
        middle, radius, shape = (
            random.integers(48, 80, 2),
            int(random.integers(28, 44)),
            random.choice(["circle", "square"]),
        )
        if shape == "circle":
            cv2.circle(picture, middle.tolist(), radius, COLOURS[colour][::-1], -1)
        else:
            cv2.rectangle(picture, (middle - radius).tolist(), (middle + radius).tolist(), COLOURS[colour][::-1], -1)
        cv2.imwrite(str(folder / f"{name}-{i}.png"), picture)
        question, answer = f"What color is the {shape}?", f"The {shape} is {colour}." if name == "learned" else colour
        if name == "facts":
            country, answer = list(CAPITALS.items())[i]
            question = f"What is the capital of {country}?"
        lines.append(json.dumps({"image": f"{name}-{i}.png", "question": question, "answer": answer}))
    (folder / f"{name}.jsonl").write_text("\n".join(lines), "utf-8")
    return folder / f"{name}.jsonl"


@torch.no_grad()
def score(policy: deft.Policy, questions: Questions) -> str:
    pictures, asked, words = questions.take(np.arange(len(questions)), policy.model.config.images)
    said = policy.model.answer(functools.partial(eagerly, policy.device), torch.from_numpy(pictures)[:, None], asked)
    print(f"{asked[0]} {said[0]!r}", file=sys.stderr)
    right = sum(bool(re.search(rf"\b{word}\b", text, re.IGNORECASE)) for word, text in zip(words, said, strict=True))
    return "{} of {} ({:.0%} to {:.0%})".format(right, len(said), *wilson(right, len(said)))


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    data = folder / "data" if (folder / "data").exists() else deft.collect("skills/place", folder / "data", 20)
    held_out = [
        Questions(write_questions(folder, *entry)) for entry in (("shapes", 30, 1), ("facts", len(CAPITALS), 2))
    ]
    runs = {
        "untuned": {"steps": 1, "learning_rate": 1e-12, "tuned_layers": 1},
        "robot alone": {},
        "co-fine-tuned": {"questions": str(write_questions(folder, "learned", 200, 0)), "question_share": 1 / 3},
    }
    print("| Training | Other drawings | Facts | Action loss at the end |")
    for name, settings in runs.items():
        checkpoint = deft.train_policy("rt2-small", data, folder / name, **SETTINGS | settings)
        policy, loss = deft.load(checkpoint), read_record(checkpoint).curve[-1]["tokens"]
        print(f"| {name} | {' | '.join(score(policy, questions) for questions in held_out)} | {loss:.2f} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
