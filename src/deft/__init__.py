"""Train, adapt and serve vision-language-action robot policies."""

from typing import TYPE_CHECKING

from deft.extras import lazy_names

if TYPE_CHECKING:
    from deft.adapt.run import adapt_policy
    from deft.data.check import check_data
    from deft.data.dataset import Dataset, open_dataset
    from deft.data.hdf5 import import_hdf5
    from deft.data.view import view_data
    from deft.demo import run_demo
    from deft.errors import DeftError
    from deft.evaluate.answers import evaluate_questions
    from deft.evaluate.bench import bench
    from deft.evaluate.precision import fp8_drift
    from deft.evaluate.recorded import evaluate_data
    from deft.evaluate.rollouts import evaluate_task
    from deft.models.families import add_family
    from deft.navigation.scores import navigate
    from deft.navigation.survey import map_bags
    from deft.nn.fast import FastTokenizer
    from deft.robot.robot import Robot
    from deft.runtime.chunk import Chunk
    from deft.runtime.policy import Policy, load
    from deft.runtime.session import Session
    from deft.runtime.share import export, push
    from deft.serve.server import Server
    from deft.serve.verify import verify
    from deft.sim.collect import collect
    from deft.standup.export import export_standup
    from deft.standup.training import train_standup
    from deft.standup.trials import evaluate_standup, play_standup
    from deft.synth.job import synthesize
    from deft.synth.vqa import make_questions
    from deft.train.reword import reword
    from deft.train.trainer import train_policy

__all__ = [
    "Chunk",
    "Dataset",
    "DeftError",
    "FastTokenizer",
    "Policy",
    "Robot",
    "Server",
    "Session",
    "adapt_policy",
    "add_family",
    "bench",
    "check_data",
    "collect",
    "evaluate_data",
    "evaluate_questions",
    "evaluate_standup",
    "evaluate_task",
    "export",
    "export_standup",
    "fp8_drift",
    "import_hdf5",
    "load",
    "make_questions",
    "map_bags",
    "navigate",
    "open_dataset",
    "play_standup",
    "push",
    "reword",
    "run_demo",
    "synthesize",
    "train_policy",
    "train_standup",
    "verify",
    "view_data",
]

_HOMES = {
    "adapt.run": ("adapt_policy",),
    "runtime.share": ("export", "push"),
    "data.view": ("view_data",),
    "data.hdf5": ("import_hdf5",),
    "data.check": ("check_data",),
    "data.dataset": ("Dataset", "open_dataset"),
    "demo": ("run_demo",),
    "errors": ("DeftError",),
    "evaluate.answers": ("evaluate_questions",),
    "evaluate.bench": ("bench",),
    "evaluate.precision": ("fp8_drift",),
    "evaluate.recorded": ("evaluate_data",),
    "evaluate.rollouts": ("evaluate_task",),
    "models.families": ("add_family",),
    "navigation.scores": ("navigate",),
    "navigation.survey": ("map_bags",),
    "nn.fast": ("FastTokenizer",),
    "robot.robot": ("Robot",),
    "runtime.chunk": ("Chunk",),
    "runtime.policy": ("Policy", "load"),
    "runtime.session": ("Session",),
    "serve.server": ("Server",),
    "serve.verify": ("verify",),
    "sim.collect": ("collect",),
    "standup.export": ("export_standup",),
    "standup.training": ("train_standup",),
    "standup.trials": ("evaluate_standup", "play_standup"),
    "synth.job": ("synthesize",),
    "synth.vqa": ("make_questions",),
    "train.reword": ("reword",),
    "train.trainer": ("train_policy",),
}

__getattr__ = lazy_names(__name__, _HOMES)
