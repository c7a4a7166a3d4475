"""AdamW, or Muon for the hidden matrices with AdamW for the rest."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from deft.train.recipe import Recipe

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

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices, updates = [matrix for matrix in group["params"] if matrix.grad is not None], []
            for matrix in matrices:
                if not self.state[matrix]:
                    self.state[matrix]["momentum"] = torch.zeros_like(matrix)
                momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
                updates.append(_wide(matrix.grad.lerp(momentum, MOMENTUM)))
            for matrix, update in zip(matrices, orthogonalize(torch.stack(updates)) if updates else (), strict=True):
                rate = (
                    group["lr"] * 0.2 * max(matrix.shape) ** 0.5
                )  # as large as AdamW's step, so that they share a rate
                _wide(matrix).mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=rate)


def orthogonalize(x: Tensor) -> Tensor:  # [N, rows, columns], rows <= columns
    """Bring each singular value near 1, by Newton-Schulz iteration."""
    (a, b, c), x = QUINTIC, x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


class Optimizer:
    def __init__(self, network: nn.Module, recipe: Recipe) -> None:
        self._named = {name: tensor for name, tensor in network.named_parameters() if tensor.requires_grad}
        linear = {layer.weight for layer in network.modules() if isinstance(layer, nn.Linear)}
        hidden = [
            p for p in self._named.values() if recipe.optimizer == "muon" and p in linear and min(p.shape) > NARROW
        ]
        others = [p for p in self._named.values() if not any(p is matrix for matrix in hidden)]
        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(others, weight_decay=recipe.weight_decay, fused=True)
        ]
        if hidden:
            self._parts.append(Muon(hidden, recipe.weight_decay))

    def step(self, loss: Tensor, rate: float) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self._named.values(), 1.0, foreach=not loss.is_mps)
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = rate
            part.step()
            part.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        states = ((name, part.state.get(tensor, {})) for part in self._parts for name, tensor in self._named.items())
        return {f"{name}/{key}": value for name, state in states for key, value in state.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        owner = {tensor: part for part in self._parts for group in part.param_groups for tensor in group["params"]}
        for path, value in tensors.items():
            name, key = path.split("/")
            tensor = self._named[name]
            owner[tensor].state[tensor][key] = value.to(tensor.device, copy=True)
