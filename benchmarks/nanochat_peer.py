"""nanochat in plain PyTorch, with the parameter names of examples/nanochat. It is also the tests' reference."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=2**-23)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """x: [batch, length, heads, size] turns by minus the angles of turns_of()."""
    (a, b), (cos, sin) = x.chunk(2, -1), turns
    return torch.cat([a * cos + b * sin, b * cos - a * sin], -1).to(x.dtype)


def shapes(depth: int, head_size: int, vocab_size: int) -> dict[str, tuple[int, ...]]:
    dim = math.ceil(64 * depth / head_size) * head_size
    found: dict[str, tuple[int, ...]] = {"wte.weight": (vocab_size, dim), "lm_head.weight": (vocab_size, dim)}
    found |= {"smear_gate.weight": (1, 24), "smear_lambda": (1,), "backout_lambda": (1,)}
    for i in range(depth):
        own: dict[str, tuple[int, ...]] = {f"attention.w{letter}.weight": (dim, dim) for letter in "qkvo"}
        own |= {
            "mlp.w1.weight": (4 * dim, dim),
            "mlp.w2.weight": (dim, 4 * dim),
            "resid_lambda": (1,),
            "x0_lambda": (1,),
        }
        if i % 2 == (depth - 1) % 2:
            own |= {"values.table.weight": (vocab_size, dim), "values.gate.weight": (dim // head_size, 12)}
        found |= {f"layers.{i}.{name}": shape for name, shape in own.items()}
    return found


def logits_of(w: dict[str, Tensor], tokens: Tensor, depth: int, turns: Tensor, in_window: Attend) -> Tensor:
    """`in_window` is causal attention with the short window, on [batch, heads, length, size]."""
    by_head = (*tokens.shape, -1, 2 * turns.shape[-1])
    e = norm(F.embedding(tokens, w["wte.weight"]))
    gate = w["smear_lambda"] * F.linear(e[:, 1:, :24], w["smear_gate.weight"]).sigmoid()
    x = x0 = middle = torch.cat([e[:, :1], e[:, 1:] + gate * e[:, :-1]], 1)
    for i in range(depth):
        layer = f"layers.{i}."
        x = w[layer + "resid_lambda"] * x + w[layer + "x0_lambda"] * x0
        n = norm(x)
        q, k, v = (F.linear(n, w[f"{layer}attention.w{letter}.weight"]).view(by_head) for letter in "qkv")
        if i % 2 == (depth - 1) % 2:
            gate = 3 * F.linear(n[..., :12], w[layer + "values.gate.weight"]).sigmoid()
            v = v + gate.unsqueeze(-1) * F.embedding(tokens, w[layer + "values.table.weight"]).view(by_head)
        heads = [part.transpose(1, 2) for part in (1.2 * norm(rotate(q, turns)), 1.2 * norm(rotate(k, turns)), v)]
        is_full = i % 4 == 3 or i == depth - 1
        out = F.scaled_dot_product_attention(*heads, is_causal=True) if is_full else in_window(*heads)
        x = x + F.linear(out.transpose(1, 2).flatten(2), w[layer + "attention.wo.weight"])
        x = x + F.linear(F.linear(norm(x), w[layer + "mlp.w1.weight"]).relu().square(), w[layer + "mlp.w2.weight"])
        if i == depth // 2:
            middle = x
    logits = F.linear(norm(x - w["backout_lambda"] * middle), w["lm_head.weight"]).float()
    return 15 * (logits / 15).tanh()


def frequencies_of(head_size: int) -> Tensor:
    return 1e5 ** -(torch.arange(0, head_size, 2) / head_size)


def turns_of(length: int, frequencies: Tensor) -> Tensor:
    """The cosines and the sines, [2, length, 1, size / 2]."""
    angles = torch.outer(torch.arange(length), frequencies).unsqueeze(1)
    return torch.stack([angles.cos(), angles.sin()])
