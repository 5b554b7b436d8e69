"""A masked-diffusion model of bytes: it sees a text in both directions, and fills in what has been masked out.

python3 masked_diffusion.py TEXT_FILE [STEPS]
"""

import sys
from pathlib import Path

import rhea
import torch
from torch import nn

MASK, LENGTH, DIM, HEAD_SIZE = 256, 64, 128, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(DIM), nn.RMSNorm(DIM)
        self.qkv, self.out = nn.Linear(DIM, 3 * DIM, bias=False), nn.Linear(DIM, DIM, bias=False)
        self.mlp = nn.Sequential(nn.Linear(DIM, 4 * DIM), nn.GELU(), nn.Linear(4 * DIM, DIM))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, HEAD_SIZE)).unbind(2)
        x = x + self.out(rhea.ops.attention(q, k, v, causal=False).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Denoiser(rhea.Model):
    """It is written as before, blocks and after, so it can also run in a pipeline."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.places = nn.Embedding(MASK + 8, DIM), nn.Embedding(LENGTH, DIM)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm, self.output = nn.RMSNorm(DIM), nn.Linear(DIM, MASK + 8, bias=False)

    def before_blocks(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.embedding(tokens) + self.places(rhea.ops.positions(tokens))

    def after_blocks(self, x: torch.Tensor) -> torch.Tensor:
        return self.output(self.norm(x))


def main(path: str, steps: str = "1000") -> None:
    text = torch.tensor(list(Path(path).read_bytes()))

    def noised(sample: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Masks each byte with a probability t, which each sample draws from (0, 1). Only masked bytes have a label."""
        generator = torch.Generator().manual_seed(sample)
        start = int(torch.randint(len(text) - length + 1, (), generator=generator))
        clean = text[start : start + length]
        is_masked = torch.rand(length, generator=generator) < torch.rand((), generator=generator)
        return clean.masked_fill(is_masked, MASK), clean.masked_fill(~is_masked, -1)

    config = {
        "job": {"dump_folder": "outputs/masked_diffusion"},
        "training": {"seq_len": LENGTH, "local_batch_size": 16, "steps": int(steps)},
        "optimizer": {"lr": 2e-3},
        "lr_scheduler": {"warmup_steps": int(steps) // 10},
    }
    rhea.Trainer(config, model=Denoiser, data=noised).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
