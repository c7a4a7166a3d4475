"""FAST's compression and error on recordings: python benchmarks/fast.py RECORDING...

Chunks last one second. The tokenizer and the scaling are fitted without the last quarter, which is scored.
"""

import sys
import time
from pathlib import Path

import numpy as np

import deft
from deft.data.steps import Moments, Steps, fit_scaling
from deft.data.windows import gather
from deft.robot.window import Window


def row(path: str) -> str:
    steps = Steps(deft.open_dataset(path).episodes)
    horizon, cut = round(steps.robot.fps), len(steps) * 3 // 4
    scaling = fit_scaling([Moments(steps, np.array([0]), np.array([cut]))], steps.robot, horizon)
    samples = gather(steps, Window(horizon), np.arange(len(steps)), {})
    chunks, is_whole = scaling.encode_action(samples.action, samples.state), samples.action_valid.all(1)
    fast = deft.FastTokenizer.fit(chunks[: cut - horizon][is_whole[: cut - horizon]])
    scored, began = chunks[cut:][is_whole[cut:]], time.perf_counter()
    tokens = list(map(fast.encode, scored))
    back = np.stack([fast.decode(ids, *scored.shape[1:]) for ids in tokens])
    each, count = (time.perf_counter() - began) / len(scored), np.mean(list(map(len, tokens)))
    cells = (
        f"{horizon} x {scored.shape[2]}",
        f"{count:.0f}",
        f"{scored[0].size / count:.1f}",
        f"{np.abs(back - scored).mean():.3f}",
    )
    return f"| {Path(path).name} | {' | '.join(cells)} | {1000 * each:.2f} |"


if __name__ == "__main__":
    print("| Recording | Chunk | Tokens | Numbers a token | Mean error, scaled | ms there and back |")
    print("\n".join(map(row, sys.argv[1:])))
