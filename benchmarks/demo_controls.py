"""Given a finished demo's folder: the same policy in fp8, and one trained the same way but with no cameras."""

import sys
from pathlib import Path

import deft
from deft.cli.output import print_scores
from deft.sim.metaworld import TASKS

if __name__ == "__main__":
    demo = Path(sys.argv[1])
    (demo / "blind.toml").write_text("cameras = {}\n")
    deft.train_policy("rldx-tiny", demo / "data", demo / "blind", minutes=5, holdout=0, robot=demo / "blind.toml")
    for name, policy in (("fp8", deft.load(demo, dtype="fp8")), ("blind", deft.load(demo / "blind"))):
        print(name)
        print_scores([deft.evaluate_task(policy, task) for task in TASKS])
