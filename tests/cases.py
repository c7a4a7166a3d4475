"""The golden RLDX-1 checkpoints, with their reference inputs and outputs."""

import functools
import json
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

import deft
from deft.runtime.checkpoint import open_checkpoint

GOLDEN = Path(__file__).parent / "golden" / "rldx1"


def assert_close(actual, expected, tolerance=1e-4):
    actual = actual.detach().float().numpy() if isinstance(actual, torch.Tensor) else actual
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def assert_same_chunk(actual, expected, tolerance=1e-4):
    assert list(actual) == list(expected)
    for name in expected:
        assert_close(actual[name], expected[name], tolerance)


class Case:
    def __init__(self, name):
        self.name, self.folder = name, GOLDEN / name
        self.facts = json.loads((self.folder / "reference/case.json").read_bytes())
        self.inputs = load_file(self.folder / "reference/inputs.safetensors")
        self.outputs = load_file(self.folder / "reference/outputs.safetensors")
        self.tag, self.frames = self.facts["embodiment_tag"], self.facts["frames"]

    @functools.cached_property
    def policy(self):
        return self.load()

    def load(self, folder=None, **options):
        return deft.load(folder or self.folder, **{"robot": self.tag, "device": "cpu"} | options)

    def model(self):
        """As training sees it, with no transform."""
        model = open_checkpoint(self.folder).load(self.tag, torch.device("cpu"), torch.float32)
        model.network.eval()
        return model

    def section(self, prefix, index, source=None):
        tensors = source or self.inputs
        return {key.removeprefix(prefix): x[index] for key, x in tensors.items() if key.startswith(prefix)}

    def observation(self, call, row):
        return {
            "images": self.section("video.", (row, slice(call, call + self.frames))),
            "state": self.section("state.", (call, row, 0)),
            "physics": self.section("physics.", (call, row)),
            "instruction": self.facts["instructions"][row],
        }

    def noise(self, call, row):
        keys = {"action": "noise", "physics": "physics_noise"}
        return {name: self.inputs[key][call, row] for name, key in keys.items() if key in self.inputs}

    def actions(self, call, row):
        found = self.section("action.", (call, row), self.outputs)
        return {group.name: found[group.name] for group in self.policy.robot.action}

    def resets(self, call, row):
        return "reset_memory" in self.inputs and self.inputs["reset_memory"][call, row]


PLAIN, FULL = Case("plain"), Case("full")
