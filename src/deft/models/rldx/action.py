"""The multi-stream action transformer (MSAT): the velocity of noisy actions, and of the physical signal's future."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deft.models.rldx.config import ActionConfig, PhysicsConfig, RLDXConfig
from deft.models.rldx.plan import plan_actions
from deft.nn.joint import JointBlock, ParallelStream, SerialStream
from deft.nn.layers import MLP, Norm, frequencies, sinusoid, to_bias
from deft.ops.fused import Residual

TIME_PAIRS = 128


class Condition(NamedTuple):
    """What stays the same from one flow step to the next."""

    cognition: Tensor  # [B, C, D]
    state: Tensor  # [B, 1, W]
    history: Tensor | None  # [B, L, W]: of the physical signal
    bias: Tensor | None  # [B, 1, 1, T]: hides dropped memory and missing physics
    slot: int


class SignalEncoder(nn.Module):
    """One token for each step of a signal, told a time or an index."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.embed, self.mlp = nn.Linear(inputs, width), MLP(2 * width, width, width, nn.SiLU())

    def forward(self, x: Tensor, u: Tensor) -> Tensor:  # [B, T, inputs], with u [B or 1, T or 1] -> [B, T, W]
        x = self.embed(x)
        return self.mlp(torch.cat([x, sinusoid(u, x.shape[-1]).type_as(x).expand_as(x)], -1))


class Readout(nn.Module):
    def __init__(self, config: ActionConfig) -> None:
        super().__init__()
        self.norm, self.modulate = Norm(), nn.Linear(config.width, 2 * config.width)
        self.out = nn.Linear(config.width, config.output_width)

    def forward(self, stream: Residual, time: Tensor) -> Tensor:
        shift, scale = self.modulate(F.silu(time)).chunk(2, -1)
        return self.out(torch.addcmul(shift, self.norm.add(stream)[1], 1 + scale))


class RobotLayers(nn.Module):
    """The weights that differ from one robot to another."""

    def __init__(self, c: ActionConfig) -> None:
        super().__init__()
        self.state = MLP(c.state_width, c.robot_width, c.width, nn.ReLU())
        self.action = SignalEncoder(c.action_width, c.width)
        self.velocity = MLP(c.output_width, c.robot_width, c.action_width, nn.ReLU())


class PhysicsLayers(nn.Module):
    def __init__(self, config: PhysicsConfig, c: ActionConfig) -> None:
        super().__init__()
        self.history = SignalEncoder(config.width, c.width)
        self.blank = nn.Parameter(torch.zeros(1, 1, c.width)) if config.dropout else None
        if config.predict:
            self.future, self.readout = SignalEncoder(config.width, c.width), Readout(c)
            self.velocity = MLP(c.output_width, c.width, config.width, nn.SiLU())


class ActionModel(nn.Module):
    def __init__(self, config: RLDXConfig, robots: int) -> None:
        super().__init__()
        self.config, c, cognition = config, config.action, config.decoder.width
        own = [c.width] * (2 if config.physics else 1)

        def narrowed(width: int) -> int:
            return int(2 / 3 * int(c.mlp_ratio * width))

        def serial(width: int) -> SerialStream:
            return SerialStream(width, c.heads, c.head_width, narrowed(width), c.dropout)

        def parallel(width: int) -> ParallelStream:
            return ParallelStream(width, c.head_width, int(c.mlp_ratio * width), narrowed(width), c.dropout)

        self.robots: Any = nn.ModuleList(RobotLayers(c) for _ in range(robots))
        self.physics = PhysicsLayers(config.physics, c) if config.physics else None
        self.norm_cognition = Norm(cognition, eps=1e-5) if c.norm_cognition else nn.Identity()
        self.blank_state = nn.Parameter(torch.zeros(1, 1, c.width)) if c.state_dropout else None
        self.positions = nn.Parameter(torch.randn(c.positions, c.width) * 0.02) if c.positions else None
        self.time = MLP(2 * TIME_PAIRS, c.width, c.width, nn.SiLU())
        self.double_blocks = nn.ModuleList(
            JointBlock([serial(width) for width in (cognition, *own)], c.heads) for _ in range(c.double_depth)
        )
        self.join = nn.Linear(cognition, c.width) if cognition != c.width else nn.Identity()
        self.single_blocks = nn.ModuleList(
            JointBlock([parallel(w) for w in own], c.heads) for _ in range(c.single_depth)
        )
        self.readout = Readout(c)

    def condition(
        self,
        cognition: Tensor,  # [B, C, D]
        state: Tensor,  # [B, state width]
        history: Tensor | None = None,  # [B, L, P]
        has_physics: Tensor | None = None,  # bool [B]
        has_memory: Tensor | None = None,  # bool [B]
        slot: int = 0,
    ) -> Condition:
        config, dtype, bias = self.config, cognition.dtype, None
        if self.physics and history is not None:
            index = torch.arange(history.shape[1], device=history.device)
            history = self.physics.history(history.to(dtype), index[None])
        if has_physics is not None or has_memory is not None:
            count, physics = cognition.shape[1], len(config.window.physics + config.window.physics_future)
            visible = state.new_ones(len(state), count + 2 + config.action.horizon + physics, dtype=torch.bool)
            if has_physics is not None:
                visible[:, -physics:] = has_physics[:, None]
            if has_memory is not None and config.memory:
                visible[:, count - config.memory.tokens : count] = has_memory[:, None]
            bias = to_bias(visible, dtype)[:, None, None]
        state = self.robots[slot].state(state.to(dtype))[:, None]
        return Condition(self.norm_cognition(cognition), state, history, bias, slot)

    def forward(self, condition: Condition, xs: Sequence[Tensor], t: Tensor, action_t: Tensor) -> list[Tensor]:
        """`xs` is the noisy chunk [B, H, A] and, if it is predicted, the noisy physical signal [B, H, P]."""
        cognition, state, history, bias, slot = condition
        horizon, dtype = self.config.action.horizon, cognition.dtype
        plan = plan_actions(self.config, cognition.shape[1], t.device)
        time = self.time(_time_code(t).to(dtype))[:, None]
        actions = self.robots[slot].action(xs[0].to(dtype), action_t)
        if self.positions is not None:
            actions = actions + self.positions[:horizon]
        streams = [Residual(cognition), Residual(torch.cat([time, state, actions], 1))]
        if self.physics and history is not None:
            future = [self.physics.future(x.to(dtype), t[:, None]) for x in xs[1:]]
            streams.append(Residual(torch.cat([history, *future], 1)))

        for block in self.double_blocks:
            streams = block(streams, plan.double_rope, bias)
        streams = [Residual(torch.cat([self.join(streams[0].total()), streams[1].total()], 1)), *streams[2:]]
        for i, block in enumerate(self.single_blocks, 1):
            streams = block(streams, plan.single_rope, bias, horizon if i == len(self.single_blocks) else None)

        velocities = [self.robots[slot].velocity(self.readout(streams[0], time))]
        if self.physics and len(xs) > 1:
            velocities.append(self.physics.velocity(self.physics.readout(streams[1], time)))
        return [self.config.flow.velocity(output, x, t) for output, x in zip(velocities, xs, strict=True)]


def _time_code(t: Tensor) -> Tensor:  # [B] -> [B, 256]
    """Unlike `sinusoid`, cosines come first and the last frequency is exactly 1/10000."""
    angles = t[:, None] * frequencies(TIME_PAIRS, 10_000.0 ** (TIME_PAIRS / (TIME_PAIRS - 1)), t.device)
    return torch.cat([angles.cos(), angles.sin()], -1)
