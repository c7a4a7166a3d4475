from pathlib import Path

import deft


def main(task: list[str], out: Path, episodes: int = 50, seed: int = 0) -> None:
    """Record scripted demonstrations as a LeRobot v3.0 dataset.

    Args:
        task: One or more of pick-place, faucet-open, faucet-close, skills/<task> and metaworld/<task>.
        out: A new folder.
        episodes: Demonstrations of each task.
        seed: Decides the start states.
    """
    print(f"Wrote {deft.collect(task, out, episodes, seed)}")
