"""LeRobot's own `lerobot-rollout` drives a simulated arm. Run in LeRobot's environment; see docs/serving.md."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

DEFT = Path(__file__).parents[3]
SERVER = """
import sys, deft
from pathlib import Path
from tests.factories import train, write_arm_dataset
folder = Path(sys.argv[1])
with deft.Server(train(write_arm_dataset(folder / "data"), folder / "run", steps=200, batch_size=16), port=0) as server:
    print(server.address, flush=True)
    sys.stdin.read()
"""
ROLLOUT = """
import json, os
from dataclasses import dataclass
import numpy as np
from lerobot.robots import Robot, RobotConfig
from lerobot.scripts import lerobot_rollout

@RobotConfig.register_subclass("toy")
@dataclass
class ToyConfig(RobotConfig):
    pass

class Toy(Robot):
    config_class, name, cameras, is_connected, is_calibrated = ToyConfig, "toy", {}, True, True
    action_features = dict.fromkeys(["a.pos", "b.pos", "c.pos", "d.vel"], float)
    observation_features = action_features | {"top": (32, 32, 3)}
    pose, path = {"a.pos": 0.0, "b.pos": 0.0, "c.pos": 0.25, "d.vel": 0.5}, []
    connect = calibrate = configure = lambda self: None

    def get_observation(self):
        return self.pose | {"d.vel": 0.5, "top": np.random.randint(256, size=(32, 32, 3), dtype=np.uint8)}

    def send_action(self, action):
        self.pose = self.pose | action
        self.path.append(list(map(float, self.pose.values())))
        return action

    def disconnect(self):
        print(json.dumps(self.path))

import lerobot.rollout.context
lerobot.rollout.context.make_robot_from_config = Toy
lerobot_rollout.main()
"""


def test_the_arm_turns_the_way_it_is_told(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([DEFT / ".venv/bin/python", "-c", SERVER, tmp_path], cwd=DEFT, **pipes) as server:
        address = server.stdout.readline().strip()
        subprocess.run([sys.executable, "-m", "lerobot_policy_deft", address, tmp_path / "policy"], check=True)
        for task, direction in (("turn left", 1), ("turn right", -1)):
            options = f"--policy.path={tmp_path}/policy --robot.type=toy --robot.calibration_dir={tmp_path} --fps=10"
            options += " --duration=2 --strategy.type=base --device=cpu --return_to_initial_position=false"
            command = [sys.executable, "-c", ROLLOUT, *options.split(), f"--task={task}"]
            path = np.array(
                json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
            )
            assert len(path) > 10
            assert 0.03 < direction * np.diff(path[:, 0]).mean() < 0.07  # it was shown 0.05 a step
