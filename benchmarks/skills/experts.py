"""Each expert's success over 200 episodes, and how many pictures a second one core renders."""

import time

from deft.sim.skills.suite import NAMES, Skill

EPISODES, PICTURES = 200, 500


def succeeds(skill: Skill, episode: int) -> bool:
    skill.reset("evaluation", 0, episode)
    for _ in range(skill.max_steps):
        if (status := skill.step(skill.expert_action())).is_over:
            break
    return status.succeeded


if __name__ == "__main__":
    for name in NAMES:
        with Skill(name) as skill:
            wins, began = sum(succeeds(skill, episode) for episode in range(EPISODES)), time.thread_time()
            pictures = sum(len(skill.observe(depth=True)["images"]) for _ in range(PICTURES))
            print(
                f"{name:22} {wins} of {EPISODES}, {pictures / (time.thread_time() - began):.0f} RGB-D pictures a second"
            )
