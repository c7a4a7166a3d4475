"""From a critic's verdicts to each plan's advantage."""

from collections.abc import Sequence

import numpy as np

from deft.adapt.film import Verdict

MEMORY = 0.9  # of a capability, from one iteration to the next
ACHIEVED = 0.8
FAR = 0.6
LEAST_WEIGHT = 0.2
LEAST_SPREAD = 0.1  # of returns; a group that differs by less is not scaled up, as that is the critic's noise


def credited(verdict: Verdict) -> np.ndarray:  # -> [T, K]
    """Only a finish that passes the second check completes the last sub-goal. Pleasing the critic earns half of it."""
    progress = verdict.progress.copy()
    progress[:, -1] /= 2
    if verdict.finished_at is not None:
        progress[verdict.finished_at :] = 1
    return progress


def worth_repeating(verdict: Verdict) -> int:
    """How many plans: all up to a finish, or, of a rollout that got far, those that took it most of that way."""
    way = verdict.progress.mean(1)
    return verdict.finished_at or (int((way >= way[-1] - 0.1).argmax()) if way[-1] >= FAR else 0)


def updated(capabilities: Sequence[float], progress: np.ndarray) -> list[float]:  # [K], [N, T, K]
    return (MEMORY * np.array(capabilities) + (1 - MEMORY) * (progress[:, -1] >= ACHIEVED).mean(0)).tolist()


def weights(capabilities: Sequence[float]) -> np.ndarray:  # -> [K]
    """They keep a floor and sum to 1, so the reward keeps its scale once every sub-goal is mastered."""
    needs = np.maximum(1 - np.array(capabilities), LEAST_WEIGHT)
    return needs / needs.sum()


def advantages(rewards: np.ndarray, group: int, discount: float) -> np.ndarray:  # [N, T] -> [N, T]
    """What each plan led to, against the same plan of the other rollouts from its start."""
    lags = np.arange(rewards.shape[1]) - np.arange(rewards.shape[1])[:, None]
    returns = (rewards @ np.triu(discount ** np.abs(lags)).T).reshape(-1, group, rewards.shape[1])
    centred = returns - returns.mean(1, keepdims=True)
    return (centred / np.maximum(centred.std((1, 2), keepdims=True), LEAST_SPREAD)).reshape(rewards.shape)


def outcome_advantages(successes: np.ndarray, group: int) -> np.ndarray:  # bool [N] -> [N, 1]
    """Plain GRPO, as in SimpleVLA-RL."""
    grouped = successes.reshape(-1, group).astype(float)
    return ((grouped - grouped.mean(1, keepdims=True)) / (grouped.std(1, ddof=1, keepdims=True) + 1e-6)).reshape(-1, 1)
