"""Write the folder that `lerobot-rollout --policy.path` takes: python -m lerobot_policy_deft ADDRESS FOLDER"""

import argparse
import os
from pathlib import Path

from deft_client import Controller, ServerError
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.processor import DeviceProcessorStep, PolicyProcessorPipeline, RenameObservationsProcessorStep

from lerobot_policy_deft import DeftConfig
from lerobot_policy_deft.modeling_deft import camera_key

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m lerobot_policy_deft", description=__doc__)
    parser.add_argument("address", help="of `deft serve`, such as ws://127.0.0.1:8000")
    parser.add_argument("folder", type=Path, help="a new one")
    args = parser.parse_args()
    try:
        with Controller(args.address, os.environ.get("DEFT_KEY")) as controller:
            robot = controller.describe()["robot"]
        args.folder.mkdir(parents=True)
    except (OSError, ServerError) as error:
        parser.error(str(error))
    state, action = (sum(group["width"] for group in robot[kind]) for kind in ("state", "action"))
    inputs = {camera_key(c): PolicyFeature(FeatureType.VISUAL, (3, *(c["size"] or (0, 0)))) for c in robot["cameras"]}
    inputs["observation.state"] = PolicyFeature(FeatureType.STATE, (state,))
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (action,))}
    DeftConfig(input_features=inputs, output_features=outputs, device="cpu", address=args.address).save_pretrained(
        args.folder
    )
    steps = [RenameObservationsProcessorStep(rename_map={}), DeviceProcessorStep(device="cpu")]
    PolicyProcessorPipeline(steps, name="policy_preprocessor").save_pretrained(args.folder)
    PolicyProcessorPipeline([], name="policy_postprocessor").save_pretrained(args.folder)
    print(f"Run: lerobot-rollout --policy.path={args.folder} --fps={robot['fps'] or 30:g} --task=... --robot.type=...")
