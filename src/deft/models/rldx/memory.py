"""Memory: a small decoder over the cognition tokens of earlier moments."""

import torch
from torch import Tensor, nn

from deft.models.rldx.config import MemoryConfig
from deft.nn.decoder import Decoder
from deft.nn.layers import to_bias


class Memory(nn.Module):
    def __init__(self, config: MemoryConfig) -> None:
        super().__init__()
        self.config, self.decoder = config, Decoder(config.decoder)

    def forward(self, entries: Tensor) -> Tensor:  # [B, K, M, D], oldest first -> [B, M, D]
        x, tokens = entries.flatten(1, 2), self.config.tokens
        index = torch.arange(x.shape[1], device=x.device)
        order = index if self.config.causal else index // tokens
        rope = self.config.decoder.rope((index // tokens)[None, :, None])
        return self.decoder(x, rope, to_bias(order[:, None] >= order, x.dtype), keep=tokens)[0]
