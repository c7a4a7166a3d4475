"""A network in training: what is frozen, adapted, recomputed and spread over processes; and one step of it."""

import functools
import math
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from deft.errors import DeftError, require
from deft.models.families import family_of
from deft.nn import lora
from deft.nn.layers import Block
from deft.nn.weights import fill, require_room
from deft.runtime.devices import has_bfloat16
from deft.train.augment import augment
from deft.train.feed import Piece
from deft.train.optimizer import Optimizer
from deft.train.recipe import Recipe
from deft.train.team import Team, whole

T = TypeVar("T")
ADVICE = "Try --recipe lora, or more GPUs."


class Entrance(nn.Module):
    """FSDP gathers weights when a module is called, so every use of the network comes through here."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, function: Callable[..., T], *args: object) -> T:
        return function(*args)


class Learner:
    def __init__(
        self,
        network: nn.Module,
        read: Callable[[str], Tensor],
        source: object,
        new: Collection[str],
        recipe: Recipe,
        team: Team,
    ) -> None:
        """`network` is on the meta device, and gets its tensors from `read`. `new` names the untrained ones."""
        self.network, self._recipe, self._team, self._new = network, recipe, team, set(new)
        self._is_narrow = recipe.precision == "bfloat16" or (recipe.precision == "auto" and has_bfloat16(team.device))
        self._has_old = any(name not in self._new for name, _ in network.named_parameters())
        require(self._has_old or not recipe.lora_rank, "LoRA adapts trained weights, and this preset has none.")
        for name, tensor in network.named_parameters():
            tensor.requires_grad_(name in self._new or self._is_tuned(name))
            if (
                self._is_narrow
                and team.size == 1
                and not tensor.requires_grad
                and re.search("(weight|words|head)$", name)
            ):
                tensor.data = tensor.data.to(torch.bfloat16 if tensor.ndim > 1 else tensor.dtype)
        copies = 4 + bool(recipe.ema)  # the weights, their gradient and two moments
        needed = sum(p.nbytes * (copies if p.requires_grad else 1) for p in network.parameters())
        require_room(needed // team.size, team.device, ADVICE)
        fill(network, read, source, team.device)
        self._entrance = Entrance(network.train())
        if recipe.lora_rank:
            lora.attach(network, lora.BLOCKS, recipe.lora_rank, recipe.lora_alpha / recipe.lora_rank)
        self._spread()
        self.optimizer = Optimizer(network, recipe)

    def step(self, pieces: Sequence[Piece], done: float, number: int) -> dict[str, float]:
        """Returns the whole batch's losses."""
        recipe, team = self._recipe, self._team
        over = team.sum(torch.stack([piece.model.divisors(piece.batch, piece.draws) for piece in pieces]).sum(0))
        shares: list[dict[str, Tensor]] = []
        for piece in pieces:
            batch = tree_map_only(Tensor, lambda x: x.to(team.device), piece.batch)
            if piece.picture_draws is not None:
                batch = batch._replace(images=[augment(images, piece.picture_draws, recipe) for images in batch.images])
            found = self.call(piece.model.losses, batch, piece.draws, over)
            (found["loss"].sum() * team.size).backward()  # FSDP averages gradients, and these are shares of a sum
            shares.append({name: term.detach() for name, term in found.items()})
        if self._has_old and self._new and done < recipe.new_only:
            for name, tensor in self.optimizer.trained.items():
                tensor.grad = tensor.grad if name in self._new else None
        names = sorted({name for share in shares for name in share})
        totals = torch.stack([torch.cat([share[name] for share in shares if name in share]).sum() for name in names])
        sums, norm = dict(zip(names, team.sum(totals).tolist(), strict=True)), self.optimizer.clip()
        if not math.isfinite(sums["loss"] + norm):
            raise DeftError(
                f"Step {number + 1} is not finite, and nothing was learned from it. {_blame(pieces, shares)}"
            )
        self.optimizer.step(recipe.rate(done), number)
        return sums | {"gradient": norm}

    def call(self, function: Callable[..., T], *args: object) -> T:
        """`function(*args)` on the device and in the run's precision. Every process must call together."""
        device = self._team.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self._is_narrow):
            result = self._entrance(function, *tree_map_only(Tensor, lambda x: x.to(device), args))
        if isinstance(self._entrance, FSDPModule) and not torch.is_grad_enabled():
            self._entrance.reshard()  # which only a backward pass would otherwise do
        return result

    def weights(self) -> dict[str, Tensor]:
        """What a policy should load, on the leading process's host."""
        with self.optimizer.averaged():
            tensors = ((name, whole(tensor)) for name, tensor in self.network.state_dict().items())
            return {name: tensor.to("cpu", copy=True) for name, tensor in tensors if self._team.leads}

    def _is_tuned(self, name: str) -> bool:
        if self._recipe.lora_rank:
            return bool(re.match(family_of(self.network.config).beside_adapters, name))
        if self._recipe.tuned_layers < 0 or not re.match(r"backbone\.(tower|words|head|decoder)", name):
            return True
        layer = re.match(r"backbone\.decoder\.layers\.(\d+)", name)
        return bool(
            layer
            and int(layer[1])
            >= len([*self.network.get_submodule("backbone.decoder.layers").children()]) - self._recipe.tuned_layers
        )

    def _spread(self) -> None:
        blocks: list[Any] = [m for m in self.network.modules() if isinstance(m, Block)]
        for block in blocks if self._recipe.activation_checkpointing else ():
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        if self._team.size > 1:
            # About a layer's cached values, which nothing changes in place.
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
            mesh = init_device_mesh(self._team.device.type, (self._team.size,))
            for module in (*blocks, self._entrance):
                fully_shard(module, mesh=mesh)


def _blame(pieces: Sequence[Piece], shares: Sequence[dict[str, Tensor]]) -> str:
    is_bad = [~share["loss"].isfinite().cpu().numpy() for share in shares]
    if any(map(any, is_bad)) and not all(map(all, is_bad)):
        faulty = [piece.name(piece.rows[chosen]) for piece, chosen in zip(pieces, is_bad, strict=True) if chosen.any()]
        return f"At fault: {'; '.join(dict.fromkeys(faulty))}. Run `deft data check`."
    seen = "; ".join(dict.fromkeys(piece.name(piece.rows) for piece in pieces))
    return f"No sample stands out among {seen}, so the learning rate is probably too high."
