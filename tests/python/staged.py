"""A module that uses all of rhea.ops, and the same model in plain PyTorch."""

import rhea
import torch
import torch.nn.functional as F
from modules import DIM, VOCAB, sample
from torch import nn

SEPARATOR = 7


def explicit_attention(q, k, v, documents, causal=True, window=99, scale=None, softcap=None, sinks=None):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[3] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    distance = (places := torch.arange(q.shape[1], device=q.device))[:, None] - places
    seen = (documents[:, :, None] == documents[:, None]) & (distance.abs() < window) & ((distance >= 0) | (not causal))
    scores = scores.masked_fill(~seen[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3)[..., : q.shape[1]], v)


def explicit_experts(x, ids, weights, gate_up, down, f=F.silu):
    gate, up = torch.einsum("...khd,...d->...kh", gate_up[ids], x).chunk(2, -1)
    return torch.einsum("...kdh,...kh->...d", down[ids], f(gate) * up * (weights * (ids >= 0))[..., None])


def with_separators(number, length):
    tokens, labels = sample(number, length)
    return tokens.masked_fill(tokens % 4 == 0, SEPARATOR), labels


class Gated(nn.Module):
    def __init__(self, units=lambda gate, up: F.silu(gate) * up):
        super().__init__()
        self.units = units
        self.a, self.b, self.c = (nn.Linear(*sizes, bias=False) for sizes in [(48, DIM), (DIM, 48), (DIM, 48)])

    def forward(self, x):
        up = self.b(x)
        return self.a(self.units(self.c(x), up))


class Layer(nn.Module):
    """With `documents` it is the reference, and works outside rhea."""

    documents = None

    def __init__(self):
        super().__init__()
        self.norm, self.mlp, self.router = nn.RMSNorm(DIM), Gated(), nn.Linear(DIM, 4)
        self.q, self.k, self.v = (nn.Linear(DIM, size, bias=False) for size in (DIM, DIM // 2, DIM // 2))
        self.experts, self.sinks = rhea.ops.Experts(4, DIM, 16, top_k=2), nn.Parameter(torch.randn(2))
        nn.init.normal_(self.experts.gate_up_proj, std=0.2)
        self.register_buffer("shift", torch.randn(DIM))

    def forward(self, x, places):
        ids, h = Layer.documents, self.norm(x + places)
        heads = [linear(h).unflatten(2, (-1, 16)) for linear in (self.q, self.k, self.v)]
        more = {"window": 6, "sinks": self.sinks}
        x = x + (
            rhea.ops.attention(*heads, **more) if ids is None else explicit_attention(*heads, ids, **more)
        ).flatten(2)
        weights, chosen = self.router(x).softmax(2).topk(2)
        matrices = () if ids is None else (self.experts.gate_up_proj, self.experts.down_proj)
        routed = explicit_experts(x, chosen, weights, *matrices) if matrices else self.experts(x, chosen, weights)
        return x + routed + self.mlp(x + self.shift), places


class Staged(rhea.Model):
    def __init__(self, layer=Layer):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(VOCAB, DIM), nn.ModuleList(layer() for _ in range(4))
        self.places, self.gain = nn.Embedding(8, DIM), nn.Parameter(torch.rand(DIM) / 10)
        self.head = nn.Linear(DIM, VOCAB, bias=False)
        self.head.weight = self.embedding.weight

    def before_blocks(self, tokens):
        ids = Layer.documents
        places = rhea.ops.positions(tokens) if ids is None else (ids[:, :, None] == ids[:, None]).tril(-1).sum(2)
        return self.embedding(tokens), self.places(places) * self.gain

    def after_blocks(self, x, places):
        return 5 * torch.tanh(self.head(x * self.gain) / 5)


class Reference(Staged):
    def forward(self, tokens):
        ends = (tokens == SEPARATOR).int()
        Layer.documents = ends.cumsum(1) - ends
        try:
            return super().forward(tokens)
        finally:
            Layer.documents = None
