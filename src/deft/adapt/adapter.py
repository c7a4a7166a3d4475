"""A frozen policy with low-rank adapters, which are all that adapting changes."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from deft.adapt.setup import Start
from deft.files import new_folder
from deft.models.stored import Stored
from deft.nn import lora
from deft.runtime.checkpoint import Manifest, open_checkpoint
from deft.runtime.devices import DTYPES, choose_dtype
from deft.runtime.graphs import eagerly
from deft.train.run import RECORD
from deft.train.start import Origin

Adapter = dict[str, Tensor]
"""`lora_a` and `lora_b` of each layer, whose weight changes by their product."""
SMALL_RANK, RANK = 64, 16


class Adapted:
    def __init__(self, start: Start, has_adapters: bool = True) -> None:
        """A small model is adapted in every layer, and a large one in its decoder and its action model."""
        self.stored, self.device = open_checkpoint(start.checkpoint), torch.device(start.device)
        self.model = self.stored.load(start.robot.name, self.device, DTYPES[choose_dtype(None, self.device)])
        network = self.model.network.requires_grad_(False).eval()
        self._frozen, is_small = list(network.state_dict()), Origin(self.model.config, None).is_small
        if has_adapters:
            rank = start.settings.rank or (SMALL_RANK if is_small else RANK)
            lora.attach(network, "" if is_small else lora.BLOCKS, rank, 1)
        self._tensors = {name: tensor for name, tensor in network.named_parameters() if tensor.requires_grad}
        for name, tensor in self._tensors.items():
            if name.endswith("lora_a"):
                torch.nn.init.orthogonal_(tensor)  # so that a step in lora_b is a step of that size in the layer

    @property
    def adapter(self) -> Adapter:
        """A copy, on the host."""
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in self._tensors.items()}

    @torch.no_grad()
    def wear(self, adapter: Adapter) -> None:
        for name, tensor in self._tensors.items():
            tensor.copy_(adapter[name])

    def run(self, function: Callable[..., Any], *args: object) -> Any:
        """With gradients."""
        return eagerly(self.device, function, *args)

    def fingerprint(self) -> str:
        """Of the frozen weights and the robot. An adapter means nothing on any others."""
        found, tensors = hashlib.sha256(self.model.robot.name.encode()), self.model.network.state_dict()
        for name in self._frozen:
            found.update(tensors[name].flatten().bfloat16().view(torch.int16).cpu().numpy().data)
        return found.hexdigest()[:16]


def save_policy(stored: Stored, robot: str, folder: Path, adapter: Adapter | None = None) -> None:
    """One robot's policy as a whole checkpoint, with the stored weights and not their rounded copies."""
    config, facts = stored.config(robot), (stored.vlm, stored.trained_on, stored.knows_advantage)
    manifest = Manifest(config, stored.tokenizer, [stored.scaling(robot)], None, 1, *facts)
    frozen = {name: stored.read(name, robot).contiguous().clone() for name in stored.family.blank(config).state_dict()}
    with new_folder(folder) as draft:
        manifest.write(draft, frozen | (adapter or {}))
        if (stored.folder / RECORD).exists():  # which tells a later `deft adapt` the recipe and the demonstrations
            shutil.copyfile(stored.folder / RECORD, draft / RECORD)


def blend(adapters: Sequence[Adapter], shares: Sequence[float], like: Adapter) -> Adapter:
    """The weighted sum of their products, as nearly as the rank of `like` allows.

    Averaging each factor would be wrong, as the products would then hold cross terms.
    """
    blended = dict(like)
    for a in (name for name in like if name.endswith("lora_a")):
        b, rank = a.removesuffix("a") + "b", len(like[a])
        basis, triangle = torch.linalg.qr(torch.cat([adapter[a] for adapter in adapters]).T)
        left = torch.cat([share * adapter[b] for adapter, share in zip(adapters, shares, strict=True)], 1)
        u, sizes, vh = torch.linalg.svd(left @ triangle.T, full_matrices=False)
        kept = min(rank, len(sizes))
        blended[a] = torch.cat([vh[:kept] @ basis.T, like[a][kept:]])
        blended[b] = F.pad((u * sizes)[:, :kept], (0, rank - kept))
    return blended
