"""Reproduce the skills tables and their pictures: python -m benchmarks.skills DIR [--lerobot PYTHON]

The same command again goes on from where it stopped.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import tyro

from benchmarks.skills import pictures, tables
from benchmarks.skills.runs import MODULE_MINUTES, Folder


def main(
    folder: Path, /, lerobot: str | None = None, cores: int = 2, one_checkpoint: bool = False, families: bool = False
) -> None:
    """
    Args:
        folder: For the data, runs, scores, tables and pictures.
        lerobot: The Python of an environment that has LeRobot, to train its Diffusion Policy too.
        cores: Runs side by side. Each uses one core.
        one_checkpoint: Also train one policy for all tasks, by the three recipes. This takes two hours.
        families: Also train the tiny presets of pi, RDT and RT-2. This takes an hour more.
    """
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    runs = Folder(folder.resolve())
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(tables.chain, runs, one_checkpoint)]
        jobs += [pool.submit(tables.module_row, runs, task, lerobot) for task in MODULE_MINUTES]
        jobs += [pool.submit(tables.family_row, runs, name) for name in tables.FAMILY_RUNS if families]
        for job in jobs:
            job.result()
    text = "\n\n".join(
        [
            tables.modules(runs, lerobot),
            *tables.chain(runs, one_checkpoint),
            *([tables.families(runs)] if families else []),
        ]
    )
    (folder / "tables.md").write_text(text + "\n", "utf-8")
    pictures.plot_delay(runs, folder / "delay.png")
    pictures.animate(runs, folder)
    print(text)


if __name__ == "__main__":
    tyro.cli(main)
