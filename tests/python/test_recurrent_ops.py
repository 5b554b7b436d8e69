import functools

import pytest
import rhea
import torch
import torch.nn.functional as F
from modules import DIM, Plain, assert_follows, config, plain_loop
from staged import SEPARATOR, with_separators
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def recurrence(q, k, v, g, beta, documents):
    q, k = (x / (x.square().sum(3, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    decays = g.exp() * (documents.diff(prepend=documents[:, :1]) == 0)[..., None]
    state, outputs = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    for t in range(v.shape[1]):
        state = decays[:, t, :, None, None] * state
        error = v[:, t] - torch.einsum("bhkv,bhk->bhv", state, k[:, t])
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        outputs.append(torch.einsum("bhkv,bhk->bhv", state, q[:, t]) / k.shape[3] ** 0.5)
    return torch.stack(outputs, 1)


def convolution(x, weight, documents):
    taps = weight.shape[1]
    windows, owners = (
        F.pad(x, (0, 0, taps - 1, 0)).unfold(1, taps, 1),
        F.pad(documents, (taps - 1, 0)).unfold(1, taps, 1),
    )
    return F.silu((windows * weight * (owners == documents[..., None])[:, :, None]).sum(3))


class DeltaNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.gates, self.out = nn.Linear(DIM, 48), nn.Linear(DIM, 4), nn.Linear(16, DIM)
        self.taps = nn.Parameter(torch.rand(48, 4) - 0.5)

    def forward(self, x, convolve=rhea.ops.short_conv, recur=rhea.ops.gated_delta_rule):
        q, k, v = convolve(self.qkv(x), self.taps).unflatten(2, (3, 2, 8)).unbind(2)
        g, beta = self.gates(x).chunk(2, 2)
        return x + self.out(recur(q, k, v, F.logsigmoid(g), 2 * beta.sigmoid()).flatten(2))


class TokenByToken(Plain):
    def forward(self, tokens):
        ids = F.pad(tokens[:, :-1] == SEPARATOR, (1, 0)).cumsum(1)
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, functools.partial(convolution, documents=ids), functools.partial(recurrence, documents=ids))
        return self.output(x)


def test_the_ops_pass_opcheck_and_refuse_other_shapes():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 9, heads, size, device=DEVICE) for heads, size in ((2, 8), (2, 8), (4, 6)))
    g, beta = -torch.rand(2, 9, 4, device=DEVICE), torch.rand(2, 9, 4, device=DEVICE)
    x, weight = torch.randn(2, 5, 9, device=DEVICE).mT, torch.randn(5, 3, device=DEVICE)
    for leaf in (q, k, v, g, beta, x, weight):
        leaf.requires_grad_()
    for starts in (None, (torch.arange(9, device=DEVICE) // 4 * 4).int().repeat(2, 1)):
        torch.library.opcheck(torch.ops.rhea.recur, ([q, k, v, g, beta], starts, True))
        if DEVICE == "cuda":
            narrow = [x.detach().bfloat16().requires_grad_() for x in (q, k, v)]
            torch.library.opcheck(torch.ops.rhea.recur, ([*narrow, g, beta], starts, True))
        torch.library.opcheck(torch.ops.rhea.convolve, (x, weight, starts))
    plain = rhea.ops.gated_delta_rule(q, k, v, g, beta)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(rhea.ops.gated_delta_rule(q, k, v, g, beta), plain)
    with pytest.raises(rhea.InputError, match="a multiple of those heads"):
        rhea.ops.gated_delta_rule(q, k, v[:, :, :3], g[..., :3], beta[..., :3])
    with pytest.raises(rhea.InputError, match=r"\[channels, taps\]"):
        rhea.ops.short_conv(x, weight.T)


@pytest.mark.filterwarnings("error:.*uncompiled")
@pytest.mark.parametrize("more", [{}, {"activation_checkpoint.mode": "full", "compile.blocks": True}])
def test_a_module_follows_the_recurrence_within_documents(tmp_path, more):
    settings, build = config(tmp_path, document_separator=SEPARATOR), functools.partial(Plain, DeltaNet)
    with rhea.Trainer(settings, more, model=build, data=with_separators, quiet=True) as trainer:
        assert_follows(trainer, plain_loop(functools.partial(TokenByToken, DeltaNet), with_separators), 3)
