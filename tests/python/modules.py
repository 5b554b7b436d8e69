"""Modules that know nothing of rhea, and a plain PyTorch loop to hold it to."""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, DIM = 80, 32


class Recurrent(nn.Module):
    """A block of several arguments and results, with a convolution, a scalar and a parameter that nothing uses."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(DIM), nn.Linear(DIM, 48), nn.Linear(48, DIM, bias=False)
        self.kernel, self.gain = nn.Parameter(torch.rand(48, 3) - 0.5), nn.Parameter(torch.tensor(0.5))
        self.unused = nn.Parameter(torch.ones(5))

    def forward(self, places, x, *, memory, power=1):
        h = F.conv1d(F.pad(self.up(self.norm(x)).mT, (2, 0)), self.kernel[:, None], groups=48).mT
        y = self.down(h.tanh().cumsum(1) / places**power)
        y *= self.gain
        return {"x": x + y + memory, "memory": 0.5 * y, "note": "text"}


class Awkward(nn.Module):
    """Its head is tied, scaled and capped. It has a saved buffer, a frozen weight, and a block that runs twice."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, DIM, padding_idx=3)
        self.layers = nn.ModuleList(Recurrent() for _ in range(3))
        self.layers[2].up.weight = self.layers[0].up.weight
        self.head = nn.Linear(DIM, VOCAB, bias=False)
        self.head.weight = self.embedding.weight
        self.frozen = nn.Parameter(torch.rand(DIM), requires_grad=False)
        self.register_buffer("shift", torch.randn(DIM))
        self.table = torch.arange(1.0, 100)[:, None]

    def forward(self, tokens):
        x = self.embedding(tokens) * self.frozen + self.shift
        memory = torch.zeros_like(x)
        for layer in [*self.layers, self.layers[1]]:
            result = layer(self.table[: tokens.shape[1]], x, memory=memory, power=0.5)
            x, memory = result["x"], result["memory"]
            x *= 0.9
        return 7 * torch.tanh(self.head(x).float() / 4 / 7)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(DIM, 64), nn.Linear(64, DIM)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Plain(nn.Module):
    def __init__(self, block=Mlp):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(VOCAB, DIM), nn.Sequential(block(), block())
        self.output = nn.Linear(DIM, VOCAB)

    def forward(self, tokens):
        return self.output(self.layers(self.embedding(tokens)))


class Skipping(nn.Module):
    """It reads values on the host, and calls only the experts that have a token. So ranks use different ones."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(DIM, DIM) for _ in range(DIM))

    def forward(self, x):
        choice, y = x.argmax(-1), x.clone()
        for expert in choice.unique().tolist():
            y[choice == expert] += self.experts[expert](x[choice == expert])
        return y


def sample(number, length):
    tokens = torch.randint(VOCAB, (length + 1,), generator=torch.Generator().manual_seed(number))
    return tokens[:-1], tokens[1:]


def config(folder, **training):
    return {
        "job": {"dump_folder": folder},
        "training": {"seq_len": 8, "local_batch_size": 2, "global_batch_size": 4, "steps": 6, "max_norm": 0}
        | {"mixed_precision_param": "float32"}
        | training,
        "optimizer": {"lr": 0.003, "beta1": 0.9, "beta2": 0.95, "eps": 1e-6, "weight_decay": 0.1},
        "lr_scheduler": {"warmup_steps": 0, "decay_type": "constant"},
        "metrics": {"log_freq": 1},
        "debug": {"seed": 5},
    }


def plain_loop(build, data=sample):
    """Yields the loss and the module after each step."""
    torch.manual_seed(5)
    module = build()
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.003, betas=(0.9, 0.95), eps=1e-6, weight_decay=0.1)
    for step in range(100):
        tokens, labels = map(torch.stack, zip(*(data(4 * step + i, 8) for i in range(4)), strict=True))
        optimizer.zero_grad()
        loss = F.cross_entropy(module(tokens).flatten(0, 1), labels.flatten())
        loss.backward()
        optimizer.step()
        yield loss.item(), module


def assert_follows(trainer, loop, steps):
    for _ in range(steps):
        trainer.step()
        trainer.flush()
        loss, module = next(loop)
        torch.testing.assert_close(trainer.metrics["loss"], loss, rtol=1e-5, atol=0)
    assert sorted(trainer.parameter_names) == sorted(dict(module.named_parameters()))
    for name, parameter in module.named_parameters():
        torch.testing.assert_close(trainer.weight(name).cpu().view_as(parameter), parameter, rtol=0, atol=2e-5)
        if parameter.grad is not None:
            gradient = trainer.gradient(name).cpu().view_as(parameter)
            assert (gradient - parameter.grad).norm() <= 2e-4 * parameter.grad.norm(), name
