"""`deft standup export`: the actor as ONNX, with all that a robot's own program needs to run it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deft.extras import import_extra
from deft.files import new_file
from deft.standup.checkpoint import Controller, load_controller
from deft.standup.environment import FINAL_BOUND
from deft.standup.scene import CONTROL_SECONDS
from deft.standup.senses import FRAME, FRAMES

OPSET, IR_VERSION = 17, 8  # what runtimes from 2022 on can open


@torch.no_grad()
def export_standup(out: str | Path, model: str | Path | None = None, *, robot: str | Path | None = None) -> Path:
    """The graph maps `observation` [N, frames * frame] to `action` [N, J]. Its metadata `deft` holds the layout."""
    onnx, controller = import_extra("onnx", "standup"), load_controller(model, robot)
    actor, helper = controller.actor, onnx.helper
    layers, joints = actor.plain(), len(actor.pose)
    width = layers[0][0].shape[1]
    spring = -actor.spring[:, None] * torch.eye(width)[actor.angles_from :][:joints], actor.spring * actor.pose
    weights, nodes, x = list[Any](), [], "observation"

    def linear(name: str, source: str, layer: tuple[torch.Tensor, torch.Tensor]) -> str:
        names = f"{name}.weight", f"{name}.bias"
        weights.extend(onnx.numpy_helper.from_array(tensor.numpy(), n) for tensor, n in zip(layer, names, strict=True))
        nodes.append(helper.make_node("Gemm", [source, *names], [name], transB=1))
        return name

    for i, layer in enumerate(layers[:-1]):
        nodes.append(helper.make_node("Elu", [linear(f"layer{i}", x, layer)], [x := f"hidden{i}"]))
    nodes.append(
        helper.make_node("Add", [linear("last", x, layers[-1]), linear("spring", "observation", spring)], ["drive"])
    )
    nodes.append(helper.make_node("Tanh", ["drive"], ["action"]))
    ends = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", count])]
        for name, count in (("observation", width), ("action", joints))
    )
    graph = helper.make_graph(nodes, "standup", *ends, weights)
    made = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    helper.set_model_props(made, {"deft": json.dumps(_layout(controller))})
    with new_file(Path(out)) as draft:
        draft.write_bytes(made.SerializeToString())
    return Path(out)


def _layout(controller: Controller) -> dict[str, Any]:
    scene = controller.scene
    return {
        "joints": scene.names,
        **{name: np.ravel(scene.values(name)).tolist() for name in ("kp", "kd", "torque")},
        "control_hz": 1 / CONTROL_SECONDS,
        "action_bound": FINAL_BOUND,
        "frames": FRAMES,
        "frame": [{"name": part.name, "width": part.width or len(scene.names), "scale": part.scale} for part in FRAME],
    }
