from pathlib import Path

import deft


def main(task: list[str], out: Path, episodes: int = 50, seed: int = 0, depth: bool = False) -> None:
    """Record scripted demonstrations as a LeRobot v3.0 dataset.

    Args:
        task: One or more of pick-place, faucet-open, faucet-close, skills/<task> and metaworld/<task>.
        out: A new folder.
        episodes: Demonstrations of each task.
        seed: Decides the start states.
        depth: Also record depth and calibration, for 3D policies. Only the skills have them.
    """
    print(f"Wrote {deft.collect(task, out, episodes, seed, depth)}")
