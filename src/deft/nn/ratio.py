"""The policy loss of PPO and GRPO."""

import math

import torch
from torch import Tensor

MAX_RATIO = 3.0  # Ye et al.'s dual clip: a bad action that has become far likelier must not swamp the gradient


def clipped_loss(new: Tensor, old: Tensor, advantage: Tensor, low: float, high: float) -> Tensor:
    """Of each action, from its log-probabilities. Nothing is gained past a ratio of `1 - low` or `1 + high`."""
    ratio = (new - old).clamp(max=math.log(MAX_RATIO)).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
