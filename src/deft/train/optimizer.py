"""AdamW, or Muon for the hidden matrices with AdamW for the rest."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from deft.train.recipe import Recipe
from deft.train.team import spread_like, whole

MOMENTUM = 0.9
QUINTIC = 3.4445, -4.7750, 2.0315  # Jordan et al., "Muon" (2024)
NARROW = 16  # layers that meet a robot's few numbers are left to AdamW


class Muon(torch.optim.Optimizer):
    """Unlike PyTorch's, it batches equal matrices and stays in float32: most CPUs are ten times slower in bfloat16."""

    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[tuple(sorted(matrix.shape))].append(matrix)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": 0, "weight_decay": weight_decay})
        for group in self.param_groups:
            self.state.update((matrix, {"momentum": torch.zeros_like(matrix)}) for matrix in group["params"])

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices, updates = [matrix for matrix in group["params"] if matrix.grad is not None], []
            for matrix in matrices:
                momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
                updates.append(_wide(whole(matrix.grad.lerp(momentum, MOMENTUM)), matrix))
            for matrix, update in zip(matrices, orthogonalize(torch.stack(updates)) if updates else (), strict=True):
                size = 0.2 * max(matrix.shape) ** 0.5  # that of AdamW's step, so that the two share a rate
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(spread_like(_wide(update, matrix), matrix), alpha=group["lr"] * size)


def orthogonalize(x: Tensor) -> Tensor:  # [N, rows, columns], rows <= columns
    """Bring each singular value near 1, by Newton-Schulz iteration."""
    (a, b, c), x = QUINTIC, x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _wide(x: Tensor, matrix: Tensor) -> Tensor:
    return x.T if matrix.shape[0] > matrix.shape[1] else x


class Optimizer:
    """Also keeps the moving average. Its state has the same tensors from the first step on."""

    def __init__(self, network: nn.Module, recipe: Recipe, matrices: Collection[str] = ()) -> None:
        """Muon takes the linear layers' weights, and these `matrices`."""
        self.trained = {name: tensor for name, tensor in network.named_parameters() if tensor.requires_grad}
        linear = {f"{name}.weight" for name, layer in network.named_modules() if isinstance(layer, nn.Linear)}
        linear |= set(matrices)
        hidden = {
            n: p
            for n, p in self.trained.items()
            if recipe.optimizer == "muon" and n in linear and min(p.shape) > NARROW
        }
        others = {name: tensor for name, tensor in self.trained.items() if name not in hidden}
        adamw = torch.optim.AdamW([{"params": others.values()}], weight_decay=recipe.weight_decay, fused=True)
        for tensor in others.values():
            moments = {key: torch.zeros_like(tensor) for key in ("exp_avg", "exp_avg_sq")}
            adamw.state[tensor] = moments | {"step": torch.zeros((), device=tensor.device)}
        self._parts = [adamw, Muon(hidden.values(), recipe.weight_decay)] if hidden else [adamw]
        self._decay = recipe.ema
        self._average = {name: tensor.detach().clone() for name, tensor in self.trained.items() if recipe.ema}

    def clip(self) -> float:
        """Returns the gradient's norm before."""
        return whole(nn.utils.clip_grad_norm_(self.trained.values(), 1.0)).item()

    @torch.no_grad()
    def step(self, rate: float, number: int) -> None:
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = rate
            part.step()
            part.zero_grad()
        decay = min(self._decay, (1 + number) / (10 + number))  # or a short run would save its first weights
        for name, average in self._average.items():
            average.lerp_(self.trained[name], 1 - decay)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """While this lasts, the network holds the moving average, if there is one."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state(self) -> dict[str, Tensor]:
        """The tensors themselves: copying into them restores a run."""
        state = {f"{name}/value": tensor.detach() for name, tensor in self.trained.items()}
        state |= {f"{name}/average": tensor for name, tensor in self._average.items()}
        for part in self._parts:
            state |= {f"{n}/{key}": x for n, p in self.trained.items() for key, x in part.state.get(p, {}).items()}
        return state

    @torch.no_grad()
    def _swap(self) -> None:
        for name, average in self._average.items():
            value = self.trained[name].clone()
            self.trained[name].copy_(average)
            average.copy_(value)
