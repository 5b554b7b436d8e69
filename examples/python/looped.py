"""A looped transformer: its few blocks run several times over. It is plain PyTorch, apart from its base class."""

import rhea
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(dim), nn.RMSNorm(dim)
        self.qkv, self.out = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)
        self.mlp = nn.Sequential(nn.Linear(dim, 4 * dim, bias=False), nn.GELU(), nn.Linear(4 * dim, dim, bias=False))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Looped(rhea.Model, name="looped"):
    dim: int = 128  # A multiple of 64, which is a head's size.
    n_layers: int = 2
    loops: int = 3
    vocab_size: int = 256

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(self.vocab_size, self.dim)
        self.layers = nn.Sequential(*(Block(self.dim) for _ in range(self.n_layers)))
        self.norm, self.output = nn.RMSNorm(self.dim), nn.Linear(self.dim, self.vocab_size, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        first = x = self.embedding(tokens)
        for _ in range(self.loops):
            x = self.layers(x + first)
        return self.output(self.norm(x))
