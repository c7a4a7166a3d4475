"""The training objective. Its random draws are an input, so that it is a plain function."""

from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from deft.models.rldx.action import Condition
from deft.models.rldx.backbone import Prompt
from deft.models.rldx.config import RLDXConfig
from deft.models.rldx.network import RLDX
from deft.nn import flow

T = TypeVar("T")
# When acting, the given actions are the policy's own, which are rougher than demonstrations. A policy that has seen
# only smooth ones extrapolates their noise, and shakes more with every chunk.
ROUGHEST = 0.5


class Batch(NamedTuple):
    """B samples of K windows each; K is 1 without memory. Values are scaled and padded."""

    slot: int  # whose robot layers to use
    prompt: Prompt  # each distinct instruction once
    instruction: Tensor  # [B * K]: rows of `prompt`
    images: list[Tensor]  # uint8 [B * K, F, h, w, 3] for each camera
    state: Tensor  # [B, state width]
    action: Tensor  # [B, H, A]
    action_mask: Tensor  # bool [B, H, A]: false on padding and past the episode's end
    physics: Tensor | None = None  # [B, L + H, P]: history, then future
    has_physics: Tensor | None = None  # bool [B]
    future_mask: Tensor | None = None  # bool [B, H]
    distinct: tuple[Tensor, Tensor] | None = None
    """If windows repeat: those to encode, [N], and for each of the B * K its place among them."""


def distinct_windows(is_new: np.ndarray) -> tuple[Tensor, Tensor]:  # bool [B, K]
    return torch.from_numpy(np.flatnonzero(is_new)), torch.from_numpy(is_new.cumsum() - 1)


class Draws(NamedTuple):
    """N is a multiple of B: the backbone's result is shared by several draws. None means nothing is dropped."""

    t: Tensor  # [N]
    noise: list[Tensor]  # [N, H, A], then [N, H, P]
    delay: Tensor  # [N]: actions that are given clean, for Real-Time Chunking
    has_state: Tensor | None = None  # bool [N]
    has_history: Tensor | None = None
    has_memory: Tensor | None = None
    roughness: Tensor | None = None  # [N]: how much noise stays on the actions that are given


def draw(config: RLDXConfig, count: int, random: np.random.Generator) -> Draws:
    def kept(dropout: float) -> Tensor | None:
        return torch.from_numpy(random.random(count) >= dropout) if dropout else None

    return Draws(
        config.flow.draw_times(count, random),
        [
            torch.from_numpy(random.standard_normal((count, *shape), np.float32))
            for shape in config.noise_shapes.values()
        ],
        torch.from_numpy(random.integers(config.flow.trained_delay + 1, size=count)),
        kept(config.action.state_dropout),
        kept(config.physics.dropout if config.physics else 0),
        kept(config.memory.dropout if config.memory else 0),
        torch.from_numpy(random.uniform(0, ROUGHEST, count)).float() if config.flow.trained_delay else None,
    )


class Losses(NamedTuple):
    """Each sample's share, [B]. Their sum is the loss."""

    total: Tensor
    action: Tensor
    physics: Tensor | None


def divisors(config: RLDXConfig, batch: Batch, draws: Draws) -> Tensor:  # -> [2]
    """What the action and physics errors are averaged over. These add up over the pieces of a large batch."""
    return torch.stack([weights.sum() for weights in _weights(config, _repeat(batch, draws), draws)])


def losses(network: RLDX, batch: Batch, draws: Draws, over: Tensor | None = None) -> Losses:
    """`over` is the whole batch's `divisors`, if this is a piece of it."""
    config, model, count = network.config, network.action, len(batch.state)
    over = (divisors(config, batch, draws) if over is None else over) + 1e-6
    cognition = _perceive(network, batch).repeat_interleave(len(draws.t) // count, 0)
    batch = _repeat(batch, draws)
    condition = _condition(network, cognition, batch, draws.has_memory)
    if draws.has_state is not None and model.blank_state is not None:
        condition = condition._replace(state=condition.state.where(draws.has_state[:, None, None], model.blank_state))
    if draws.has_history is not None and condition.history is not None:
        assert model.physics
        assert model.physics.blank is not None
        history = condition.history.where(draws.has_history[:, None, None], model.physics.blank)
        condition = condition._replace(history=history)

    noise, targets = list(draws.noise), [batch.action]
    if config.action.mask_padding:
        noise[0] = noise[0] * batch.action_mask[:, :1]
    action_t = flow.action_times(draws.t, _clean(batch, draws))
    xs = [flow.mix(noise[0], batch.action, action_t)]
    if draws.roughness is not None:
        xs[0] = xs[0] + noise[0] * (_clean(batch, draws) * draws.roughness[:, None])[..., None]
    if batch.physics is not None and len(noise) > 1:
        targets.append(batch.physics[:, len(config.window.physics) :])
        xs.append(flow.mix(noise[1], targets[1], draws.t[:, None]))
    parts = zip(
        model(condition, xs, draws.t, action_t), noise, targets, _weights(config, batch, draws), over, strict=False
    )
    action, *physics = (
        (config.flow.errors(v, x0, x1, draws.t) * w).view(count, -1).sum(1) / n for v, x0, x1, w, n in parts
    )
    if physics and config.physics:
        return Losses(action + config.physics.loss_weight * physics[0], action, physics[0])
    return Losses(action, action, None)


def predict(network: RLDX, batch: Batch, noise: list[Tensor]) -> Tensor:  # -> [B, H, A]
    """The chunks that a policy would sample at these moments."""
    condition = _condition(network, _perceive(network, batch), batch, None)
    columns = batch.action_mask[:, :1] if network.config.action.mask_padding else None
    return network.sample(condition, noise, flow.Leftover.nothing(batch.action), columns)[0]


def _perceive(network: RLDX, batch: Batch) -> Tensor:
    def take(tensors: T, rows: Tensor | None) -> T:
        return tensors if rows is None else tree_map_only(Tensor, lambda x: x.index_select(0, rows), tensors)

    encoded, places = batch.distinct or (None, None)
    context = take(network.backbone.read(batch.prompt), take(batch.instruction, encoded))
    windows = take(network.backbone.perceive(context, take(batch.images, encoded)), places)
    windows = windows.unflatten(0, (len(batch.state), -1))
    return network.recall(windows[:, -1], network.entry(windows[:, :-1])) if network.memory else windows[:, 0]


def _condition(network: RLDX, cognition: Tensor, batch: Batch, has_memory: Tensor | None) -> Condition:
    history = None if batch.physics is None else batch.physics[:, : len(network.config.window.physics)]
    return network.action.condition(cognition, batch.state, history, batch.has_physics, has_memory, batch.slot)


def _repeat(batch: Batch, draws: Draws) -> Batch:
    """What follows the backbone, once for each draw."""
    repeats = len(draws.t) // len(batch.state)
    names = "state", "action", "action_mask", "physics", "has_physics", "future_mask"
    repeated = tree_map_only(Tensor, lambda x: x.repeat_interleave(repeats, 0), {n: getattr(batch, n) for n in names})
    return batch._replace(**repeated)


def _clean(batch: Batch, draws: Draws) -> Tensor:  # -> bool [N, H]
    return torch.arange(batch.action.shape[1], device=draws.delay.device) < draws.delay[:, None]


def _weights(config: RLDXConfig, batch: Batch, draws: Draws) -> tuple[Tensor, ...]:
    """What is left out has weight 0, so it is in neither the sum nor the divisor."""
    action = (batch.action_mask & ~_clean(batch, draws)[..., None]).float()
    if config.action.mask_padding:
        action = action / action.sum((1, 2), keepdim=True).clamp(min=1)
    if len(draws.noise) == 1 or batch.future_mask is None:
        return action, action.new_zeros(())
    counted = batch.future_mask if batch.has_physics is None else batch.future_mask & batch.has_physics[:, None]
    return action, counted[..., None].expand_as(draws.noise[1]).float()
