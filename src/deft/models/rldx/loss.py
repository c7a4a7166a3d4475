"""The training objective. Its random draws are an input, so that it is a plain function."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from deft.models.rldx.backbone import Prompt
from deft.models.rldx.config import RLDXConfig
from deft.models.rldx.network import RLDX
from deft.nn import flow


class Batch(NamedTuple):
    """B samples of K windows each; K is 1 without memory. Values are scaled and padded."""

    prompt: Prompt  # each distinct instruction once
    instruction: Tensor  # [B * K]: rows of `prompt`
    images: list[Tensor]  # uint8 [B * K, F, h, w, 3] for each camera
    state: Tensor  # [B, state width]
    action: Tensor  # [B, H, A]
    action_mask: Tensor  # bool [B, H, A]: false on padding and past the episode's end
    physics: Tensor | None = None  # [B, L + H, P]: history, then future
    has_physics: Tensor | None = None  # bool [B]
    future_mask: Tensor | None = None  # bool [B, H]


class Draws(NamedTuple):
    """N is a multiple of B: the backbone's result is shared by several draws. None means nothing is dropped."""

    t: Tensor  # [N]
    noise: list[Tensor]  # [N, H, A], then [N, H, P]
    delay: Tensor  # [N]: actions that are given clean, for Real-Time Chunking
    has_state: Tensor | None = None  # bool [N]
    has_history: Tensor | None = None
    has_memory: Tensor | None = None


def draw(config: RLDXConfig, count: int, device: torch.device) -> Draws:
    def kept(dropout: float) -> Tensor | None:
        return torch.rand(count, device=device) >= dropout if dropout else None

    t = (1 - torch.distributions.Beta(*config.flow.beta).sample((count,)).to(device)) * config.flow.max_time
    return Draws(
        t,
        [torch.randn(count, *shape, device=device) for shape in config.noise_shapes.values()],
        torch.randint(config.flow.trained_delay + 1, (count,), device=device),
        kept(config.action.state_dropout),
        kept(config.physics.dropout if config.physics else 0),
        kept(config.memory.dropout if config.memory else 0),
    )


def losses(network: RLDX, batch: Batch, draws: Draws) -> dict[str, Tensor]:
    """`loss` is what to minimise; the others are its unweighted terms."""
    config, model = network.config, network.action
    context = tree_map_only(Tensor, lambda x: x.index_select(0, batch.instruction), network.backbone.read(batch.prompt))
    windows = network.backbone.perceive(context, batch.images).unflatten(0, (len(batch.state), -1))
    cognition = network.recall(windows[:, -1], network.entry(windows[:, :-1])) if network.memory else windows[:, 0]

    repeats = len(draws.t) // len(cognition)
    cognition, state, action, mask, physics, has_physics, future_mask = tree_map_only(
        Tensor, lambda x: x.repeat_interleave(repeats, 0), (cognition, *batch[3:])
    )
    split = len(config.window.physics)
    history = None if physics is None else physics[:, :split]
    condition = model.condition(cognition, state, history, has_physics, draws.has_memory)
    if draws.has_state is not None and model.blank_state is not None:
        condition = condition._replace(state=condition.state.where(draws.has_state[:, None, None], model.blank_state))
    if draws.has_history is not None and condition.history is not None:
        assert model.physics
        assert model.physics.blank is not None
        history = condition.history.where(draws.has_history[:, None, None], model.physics.blank)
        condition = condition._replace(history=history)

    clean = torch.arange(action.shape[1], device=action.device) < draws.delay[:, None]
    action_t = flow.action_times(draws.t, clean)
    xs = [flow.mix(draws.noise[0], action, action_t)]
    xs += [flow.mix(noise, physics[:, split:], draws.t[:, None]) for noise in draws.noise[1:]]
    velocities = model(condition, xs, draws.t, action_t)

    action_loss = flow.masked_error(velocities[0], action - draws.noise[0], mask & ~clean[..., None])
    if len(xs) == 1 or not config.physics:
        return {"loss": action_loss}
    counted = future_mask if has_physics is None else future_mask & has_physics[:, None]
    physics_loss = flow.masked_error(velocities[1], physics[:, split:] - draws.noise[1], counted[..., None])
    loss = action_loss + config.physics.loss_weight * physics_loss
    return {"loss": loss, "action": action_loss, "physics": physics_loss}
