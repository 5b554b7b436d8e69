import pytest
import rhea
import torch
from modules import DIM, Mlp, Plain, assert_follows, config, plain_loop, sample
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SEPARATOR = 7


def explicit(q, k, v, documents, causal=True, window=99, scale=None, softcap=None, sinks=None):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[3] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    distance = (places := torch.arange(q.shape[1], device=q.device))[:, None] - places
    seen = (documents[:, :, None] == documents[:, None]) & (distance.abs() < window) & ((distance >= 0) | (not causal))
    scores = scores.masked_fill(~seen[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3)[..., : q.shape[1]], v)


def inputs():
    torch.manual_seed(0)
    heads = [torch.randn(2, 21, count, 16, device=DEVICE, requires_grad=True) for count in (4, 2, 2)]
    return heads, (torch.rand(2, 21, device=DEVICE) < 0.2).cumsum(1)


@pytest.mark.parametrize("more", [{}, {"causal": False}, {"window": 3, "scale": 0.5, "softcap": 2.0}, {"sinks": True}])
def test_attention_matches_explicit_scores(more):
    heads, documents = inputs()
    leaves = list(heads)
    if "sinks" in more:
        leaves.append(torch.randn(4, device=DEVICE, requires_grad=True))
        more = {"sinks": leaves[-1]}
    ours, theirs = rhea.ops.attention(*heads, documents=documents, **more), explicit(*heads, documents, **more)
    grad = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    gradients = [torch.autograd.grad(y, leaves, grad) for y in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_attention_passes_opcheck_and_compiles_whole():
    heads, documents = inputs()
    torch.library.opcheck(torch.ops.rhea.attend, (*heads, documents, True, 5, 0.25, None))
    compiled = torch.compile(rhea.ops.attention, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*heads), explicit(*heads, 0 * documents), rtol=1e-4, atol=1e-5)


def with_separators(number, length):
    tokens, labels = sample(number, length)
    return tokens.masked_fill(tokens % 4 == 0, SEPARATOR), labels


class Attending(Mlp):
    """With `documents` it is the reference, and works outside rhea."""

    documents = None

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(DIM, 3 * DIM, bias=False)

    def forward(self, x):
        ids = Attending.documents
        own_places = rhea.ops.positions(x) if ids is None else (ids[:, :, None] == ids[:, None]).tril(-1).sum(2)
        heads = self.qkv(x + own_places[..., None] / 8).unflatten(2, (3, 2, -1)).unbind(2)
        return super().forward(x + (rhea.ops.attention(*heads) if ids is None else explicit(*heads, ids)).flatten(2))


class Reference(Plain):
    def forward(self, tokens):
        ends = (tokens == SEPARATOR).int()
        Attending.documents = ends.cumsum(1) - ends
        try:
            return super().forward(tokens)
        finally:
            Attending.documents = None


def packed(folder, block, **overrides):
    settings = config(folder, document_separator=SEPARATOR)
    return rhea.Trainer(settings, overrides, model=lambda: Plain(block), data=with_separators, quiet=True)


@pytest.mark.parametrize("mode", ["none", "full"])
def test_a_module_gets_the_datas_documents(tmp_path, mode):
    with packed(tmp_path, Attending, activation_checkpoint={"mode": mode}) as trainer:
        assert_follows(trainer, plain_loop(lambda: Reference(Attending), with_separators), 4)


def test_a_layer_that_leaks_beside_it_is_refused(tmp_path):
    class Leaking(Attending):
        def forward(self, x):
            return super().forward(x + x.roll(1, 1) / 10)

    with pytest.raises(rhea.InputError, match="across their boundaries"):
        packed(tmp_path, Leaking).step()
