import numpy as np

from tests.cases import assert_same_chunk


class Robot:
    """Drives a session by steps, and keeps all that it sent in order to work out the answer another way."""

    def __init__(self, policy, seed):
        self.policy, self.session, self.random = policy, policy.session(), np.random.default_rng(seed)
        self.sent, self.instruction = [], "open the drawer"

    def sense(self):
        robot, random = self.policy.robot, self.random
        self.sent.append(
            {
                "images": {
                    c.name: random.integers(256, size=(*(c.size or (64, 64)), 3), dtype=np.uint8) for c in robot.cameras
                },
                "state": {group.name: random.normal(size=group.width) for group in robot.state},
                "physics": {group.name: random.normal(size=group.width) for group in robot.physics},
                "instruction": self.instruction,
            }
        )
        return self.sent[-1], len(self.sent) - 1

    def noise(self):
        return {name: self.random.normal(size=shape) for name, shape in self.policy.model.config.noise_shapes.items()}

    def window(self, step):
        def stacked(kind, offsets):
            moments = [self.sent[max(step + offset, 0)][kind] for offset in offsets]
            return {name: np.stack([moment[name] for moment in moments]) for name in self.sent[step][kind]}

        window = self.policy.window
        return self.sent[step] | {
            "images": stacked("images", window.frames),
            "physics": stacked("physics", window.physics),
        }

    def expected(self, noise, against=None):
        """A new session's memory moves once a call, so it is fed the remembered moments in turn."""
        fresh, now = (against or self.policy).session(), len(self.sent) - 1
        return [fresh.act(self.window(max(now + offset, 0)), noise=noise) for offset in self.policy.window.memory][-1]

    def run(self, steps, against=None):
        for _ in range(steps - 1):
            self.session.observe(*self.sense())
        (observation, step), noise = self.sense(), self.noise()
        assert_same_chunk(self.session.act(observation, step, noise=noise), self.expected(noise, against))
