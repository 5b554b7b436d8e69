#!/usr/bin/env python3
"""The recipe of train_configs/llama_160m.yaml in plain PyTorch, as an independent check of rhea's loss curve.

It draws its own initial weights and sample order, and writes OUTPUT/metrics.jsonl.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

DIM, LAYERS, HEADS, HIDDEN, VOCAB = 768, 12, 12, 2048, 50_304
BATCH, LENGTH, STEPS, WARMUP, DECAY = 32, 1024, 300, 50, 150


def linear(inputs: int, outputs: int, deviation: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=deviation)
    return layer


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], -1).to(x)


class Block(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        deep = 0.02 / (2 * depth) ** 0.5
        self.attention_norm, self.mlp_norm = nn.RMSNorm(DIM, eps=1e-5), nn.RMSNorm(DIM, eps=1e-5)
        self.qkv, self.out = linear(DIM, 3 * DIM, 0.02), linear(DIM, DIM, deep)
        self.gate, self.up, self.down = linear(DIM, HIDDEN, 0.02), linear(DIM, HIDDEN, deep), linear(HIDDEN, DIM, deep)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(rotate(q, angles), rotate(k, angles), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, DIM)
        self.blocks = nn.ModuleList(Block(depth) for depth in range(1, LAYERS + 1))
        self.norm, self.head = nn.RMSNorm(DIM, eps=1e-5), linear(DIM, VOCAB, DIM**-0.5)
        size = DIM // HEADS
        self.angles = torch.outer(torch.arange(LENGTH), 10_000 ** (-torch.arange(0, size, 2) / size))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.angles)
        return self.head(self.norm(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/gcide/train"))
    parser.add_argument("--output", type=Path, default=Path("outputs/pytorch"))
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_default_device("cuda")
    stream = np.concatenate([np.fromfile(path, "<u2", offset=1024) for path in sorted(args.data.glob("*.bin"))])
    windows = torch.tensor(stream.astype(np.int64)).unfold(0, LENGTH + 1, LENGTH)
    order = torch.cat([torch.randperm(len(windows)) for _ in range(STEPS * BATCH // len(windows) + 1)])
    model = Llama()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    losses = []
    for step, chosen in enumerate(order.split(BATCH)[:STEPS], 1):
        optimizer.param_groups[0]["lr"] = 1e-3 * min(step / WARMUP, 1, (STEPS + 1 - step) / DECAY)
        rows = windows[chosen]
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    args.output.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"step": step, "loss": loss.item()}) + "\n" for step, loss in enumerate(losses, 1))
    (args.output / "metrics.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
