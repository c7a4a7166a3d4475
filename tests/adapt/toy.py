"""A task that is learned in seconds: push a puck along a rail to its end."""

import numpy as np

from deft.data.writer import Recording, write_dataset
from deft.robot.robot import ActionGroup, Camera, Group, Robot
from deft.sim.simulator import Simulator, Status, episode_random

ROBOT = Robot("pusher", (Camera("top", (16, 16)),), (Group("hand", 1),), (ActionGroup("move", 1, delta=True),), fps=10)
INSTRUCTION = "push the puck to the end"


class Rail(Simulator):
    name, robot, max_steps, packages, replan = "rail", ROBOT, 24, (), 4

    def reset(self, split, seed, episode):
        self.hand = episode_random(self.name, split, seed, episode).uniform(0, 0.15)
        self.puck, self.is_stuck = 0.2, False

    def observe(self, cameras=None):
        picture = np.zeros((16, 16, 3), np.uint8)
        for rows, channel, place in ((slice(2, 7), 0, self.hand), (slice(9, 14), 1, self.puck)):
            picture[rows, :, channel] = 255 * np.exp(-(((np.linspace(0, 1, 16) - place) / 0.1) ** 2))
        return {"images": {"top": picture}, "state": {"hand": np.float32([self.hand])}, "instruction": INSTRUCTION}

    def step(self, action):
        self.hand = float(np.clip(self.hand + 0.1 * np.clip(action["move"][0], -1, 1), 0, 1))
        self.puck = self.puck if self.is_stuck else max(self.puck, self.hand)
        return Status(float(self.puck > 0.9))

    def picture(self):
        return self.observe()["images"]["top"]

    def close(self):
        pass


class Liar(Rail):
    def step(self, action):
        return Status(1 - super().step(action).progress)


def demonstration(episode, pace, **columns):
    rail, seen, moves, random = Rail(), [], [], np.random.default_rng(episode)
    rail.reset("demonstration", 0, episode)
    while rail.puck <= 0.9:
        seen.append(rail.observe())
        moves.append([random.normal(pace, 0.05)])
        rail.step({"move": moves[-1]})
    images, state = (
        {name: np.stack([x[kind][name] for x in seen])} for kind, name in (("images", "top"), ("state", "hand"))
    )
    flags = {name: np.full(len(seen), value) for name, value in columns.items()}
    return Recording(INSTRUCTION, images, state, {"move": np.array(moves)}, columns=flags)


def write_demonstrations(folder, paces, **columns):
    write_dataset(folder, ROBOT, (demonstration(episode, pace, **columns) for episode, pace in enumerate(paces)))
    return folder
