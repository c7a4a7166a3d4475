"""The figures in docs/synthetic.md: python -m benchmarks.synthetic DIR [RUN...]

Each run uses one core. The same command again goes on from where it stopped.
"""

import functools
import json
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file

import deft
from deft.evaluate.intervals import wilson
from deft.files import read_json, write_json
from deft.sim.collect import stack_steps
from deft.sim.simulator import Scripted
from deft.sim.tasks import open_task
from deft.synth.clips import LABELS, Maker, Note, Plan
from deft.synth.gather import write_clips
from deft.synth.generators import Scene, Simulated, Videos
from deft.synth.inverse import InverseModel, label_scenes, train_inverse
from deft.synth.replay import replay
from deft.synth.settings import Settings

TASK, RECORDED, CLIPS, EPISODES = "skills/place", 10, 1000, 100
RECIPE = {"picture_side": 32, "holdout": 0, "shift": 0, "steps": 3500, "batch_size": 64}
FEW = {"steps": 1000, "batch_size": 32, "learning_rate": 2e-3}  # for ten episodes: 170 passes
AUGMENTED = {"shift": 0.03, "brightness": 0.2, "contrast": 0.2, "saturation": 0.2, "hue": 0.02}


class Corrupted(Simulated):
    """As video models err: time runs back, a stretch freezes, or the clip turns into another scene's."""

    def generate(self, scene: Scene) -> tuple[str, Videos]:
        (instruction, videos), random = super().generate(scene), np.random.default_rng(scene.number)
        length, kind = len(videos["scene"]), random.integers(3)
        steps, at = np.arange(length), random.integers(2, length // 2)
        if kind == 2:
            other = super().generate(scene._replace(number=scene.number + 10**6))[1]
            return instruction, {name: [*videos[name][:at], *other[name][at:]] for name in videos}
        steps[at : at + length // 2] = steps[at : at + length // 2][::-1].copy() if kind else at
        return instruction, {name: [video[t] for t in steps] for name, video in videos.items()}


def true_labels(simulator: Scripted, number: int) -> dict[str, np.ndarray]:
    simulator.reset("synthesis", 0, number)
    rows = []
    while True:
        state, action = simulator.observe([])["state"], simulator.expert_action()
        rows.append({f"state/{n}": x for n, x in state.items()} | {f"action/{n}": x for n, x in action.items()})
        if simulator.step(action).is_over:
            return {name: x.astype(np.float32) for name, x in stack_steps(rows).items()}


def dataset_for(root: Path, run: str) -> Path:
    if (out := root / "datasets" / run).exists():
        return out
    plan = Plan(str(root / "data"), None, root / "job", Settings(), functools.partial(open_task, TASK))
    notes = [Note.read(plan.folder(number)) for number in range(RECORDED + CLIPS)]
    if run.isdigit():
        notes = [note for note in notes[: RECORDED + CLIPS * int(run) // 100] if note.is_kept]
    else:
        notes = [note for note in notes if note.is_kept]
        source, plan = plan, replace(plan, out=root / ("true" if run == "true-actions" else "corrupted"))
        (plan.out / "clips").mkdir(parents=True, exist_ok=True)
        for path in (source.out / "inverse", source.probe):
            (plan.out / path.name).exists() or (plan.out / path.name).symlink_to(path)
        with open_task(TASK) as simulator:
            maker = Maker(plan, simulator)
            maker.generator = Corrupted(simulator, simulator.robot.camera_names)
            for number in (note.number for note in notes if not plan.folder(note.number).exists()):
                if run != "true-actions" and number >= RECORDED and number % 3 == 0:
                    maker.make(number)
                    continue
                plan.folder(number).mkdir()
                for path in source.folder(number).iterdir():
                    if run == "true-actions" and path.name == LABELS:
                        save_file(true_labels(simulator, number), plan.folder(number) / LABELS)
                    else:
                        (plan.folder(number) / path.name).symlink_to(path)
        notes = [Note.read(plan.folder(note.number)) for note in notes]
        notes = [note for note in notes if (plan.folder(note.number) / "0.mp4").exists()]
        if run == "corrupted-filtered":  # by the probe alone
            notes = [note for note in notes if note.consistency is None or note.consistency > 0]
    write_clips(out, deft.open_dataset(root / "data"), plan, notes)
    return out


def replayed(checkpoint: Path) -> dict[str, Any]:
    with open_task(TASK) as simulator:
        scenes = (Scene("evaluation", 0, number) for number in range(EPISODES))
        labelled = label_scenes(InverseModel(checkpoint), simulator, scenes, simulator.robot.camera_names)
        done = sum(replay(simulator, scene, action, [])[1] for scene, action in labelled)
    return {"completed": done, "interval": wilson(done, EPISODES)}


def questions(root: Path) -> dict[str, Any]:
    data = root / "more" if (root / "more").exists() else deft.collect(TASK, root / "more", 150, seed=1)
    (root / "qa").exists() or deft.make_questions(data, root / "qa", 1200, holdout=0.125)
    recipe = {"questions": str(root / "qa/train.jsonl"), "question_share": 1, "picture_side": 128, "holdout": 0}
    runs = {
        "untuned": {"steps": 1, "learning_rate": 1e-12, "tuned_layers": 1, "batch_size": 1},
        "tuned": {"steps": 60, "learning_rate": 2e-4, "tuned_layers": 30, "batch_size": 8},
    }
    tuned = {name: deft.train_policy("rt2-small", data, root / name, **recipe | more) for name, more in runs.items()}
    return {name: asdict(deft.evaluate_questions(path, root / "qa/test.jsonl")) for name, path in tuned.items()}


def measure(root: Path, run: str) -> dict[str, Any]:
    data = root / "data" if (root / "data").exists() else deft.collect(TASK, root / "data", RECORDED)
    if run == "vqa":
        return questions(root)
    if run == "job":
        made = deft.synthesize(data, root / "job", TASK, episodes=CLIPS)
        return asdict(made) | {name: replayed(root / "job/inverse" / name) for name in ("recorded", "replayed")}
    if run == "inverse-alone":
        return replayed(train_inverse(deft.open_dataset(data), root / run))
    recipe = RECIPE | {"recorded": FEW, "augmented": FEW | AUGMENTED}.get(run, {})
    data, began = data if run in ("recorded", "augmented") else dataset_for(root, run), time.process_time()
    policy = deft.train_policy("rldx-tiny", data, root / "runs" / run, **recipe)
    found = {"episodes": len(deft.open_dataset(data).episodes), "training minutes": (time.process_time() - began) / 60}
    scores = (deft.evaluate_task(policy, task, EPISODES) for task in (TASK, f"{TASK}-hard"))
    return found | {score.task: (score.success_rate, score.interval) for score in scores}


RUNS = "job inverse-alone recorded augmented 25 50 100 true-actions corrupted corrupted-filtered vqa"

if __name__ == "__main__":
    torch.set_num_threads(1)
    (folder := Path(sys.argv[1]).resolve()).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or RUNS.split():
        if not (path := folder / f"{name}.json").exists():
            began = time.process_time()
            write_json(path, measure(folder, name) | {"minutes": (time.process_time() - began) / 60})
        print(name, json.dumps(read_json(path)), flush=True)
