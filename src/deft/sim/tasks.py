"""Tasks by name."""

from deft.errors import require
from deft.sim.metaworld import TASKS, MetaWorld
from deft.sim.simulator import Scripted
from deft.sim.skills.suite import Skill


def open_task(name: str, has_depth: bool = False) -> Scripted:
    if name.startswith("skills/"):
        return Skill(name, has_depth=has_depth)
    require(not has_depth, f"Only the skills suite gives depth, and {name} is not of it.")
    require(
        name in TASKS or name.startswith("metaworld/"),
        f"Unknown task {name!r}. Choose from: {', '.join(TASKS)}, skills/<task>, metaworld/<task>, "
        "or, to evaluate, libero/<suite>.",
    )
    return MetaWorld(name)
