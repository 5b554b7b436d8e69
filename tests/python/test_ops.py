import functools

import pytest
import rhea
import torch
import torch.nn.functional as F
from modules import assert_follows, config, plain_loop
from rhea.parts import as_gated_mlp
from staged import SEPARATOR, Gated, Layer, Reference, Staged, explicit_attention, explicit_experts, with_separators
from tiny import run_python

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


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
    ours, theirs = (
        rhea.ops.attention(*heads, documents=documents, **more),
        explicit_attention(*heads, documents, **more),
    )
    grad = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    gradients = [torch.autograd.grad(y, leaves, grad) for y in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_attention_passes_opcheck_and_compiles_whole():
    heads, documents = inputs()
    torch.library.opcheck(torch.ops.rhea.attend, (*heads, documents, True, 5, 0.25, None))
    compiled = torch.compile(rhea.ops.attention, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*heads), explicit_attention(*heads, 0 * documents), rtol=1e-4, atol=1e-5)


def test_autocast_changes_nothing_inside_the_ops():
    heads, documents = inputs()
    given = expert_inputs(torch.float32)

    def results():
        ys = [rhea.ops.attention(*heads, documents=documents), rhea.ops.experts(*given)]
        return [*ys, *torch.autograd.grad([y.square().sum() for y in ys], [*heads, given[0]])]

    with torch.autocast(DEVICE, torch.bfloat16):
        inside = results()
    torch.testing.assert_close(inside, results())


def expert_inputs(dtype):
    torch.manual_seed(0)
    ids = torch.rand(3, 37, 6, device=DEVICE).topk(2).indices
    ids[0, :5, 1] = -1
    shapes = [(3, 37, 128), (3, 37, 2), (6, 256, 128), (6, 128, 128)]
    x, *others = [torch.randn(shape, device=DEVICE).div(4).to(dtype).requires_grad_() for shape in shapes]
    return [x, ids, *others]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_experts_match_explicit_sums(activation, dtype, tolerance):
    given = expert_inputs(dtype)
    leaves = [x for x in given if x.requires_grad]
    ours = rhea.ops.experts(*given, activation=activation)
    theirs = explicit_experts(*(x.double() if x.requires_grad else x for x in given), getattr(F, activation))
    grad = torch.randn_like(ours)
    results = [[y, *torch.autograd.grad(y, leaves, grad.to(y))] for y in (ours, theirs)]
    for our, their in zip(*results, strict=True):
        assert (our.double() - their).norm() < tolerance * their.double().norm()


def test_experts_pass_opcheck_and_refuse_other_shapes():
    x, ids, weights, gate_up, down = expert_inputs(torch.float32)
    rows = [tensor[0].detach().requires_grad_(tensor.requires_grad) for tensor in (x, ids, weights)]
    torch.library.opcheck(torch.ops.rhea.apply_experts, (*rows, gate_up, down, "silu"))
    with pytest.raises(rhea.InputError, match=r"but got .*\[6, 128, 256\]"):
        rhea.ops.experts(x, ids, weights, gate_up.mT, down)


@pytest.mark.parametrize(
    ("units", "found"),
    [
        (lambda gate, up: F.silu(gate) * up, (["c", "b", "a"], "silu")),
        (lambda gate, up: gate * F.gelu(up, approximate="tanh"), (["b", "c", "a"], "gelu_tanh")),
        (lambda gate, up: F.gelu(gate) * up, (["c", "b", "a"], "gelu")),
        (lambda gate, up: F.silu(gate.clamp(max=100)) * up, None),
        (lambda gate, up: F.silu(gate) * up.clamp(-100, 100), None),
        (lambda gate, up: F.dropout(F.silu(gate) * up, 0.1), None),
        (lambda gate, up: F.silu(gate) * up * 1.001, None),
        (lambda gate, up: F.silu(gate).detach() * up, None),
    ],
)
def test_only_a_plain_gated_mlp_is_taken_for_one(units, found):
    assert as_gated_mlp(Gated(units)) == found


def packed(folder, layer=Layer, **overrides):
    settings = config(folder, document_separator=SEPARATOR)
    return rhea.Trainer(settings, overrides, model=functools.partial(Staged, layer), data=with_separators, quiet=True)


@pytest.mark.filterwarnings("error:.*uncompiled")
@pytest.mark.parametrize(("mode", "compiles"), [("none", False), ("full", False), ("full", True)])
def test_a_module_gets_documents_and_experts(tmp_path, mode, compiles):
    with packed(tmp_path, activation_checkpoint={"mode": mode}, compile={"blocks": compiles}) as trainer:
        assert_follows(trainer, plain_loop(Reference, with_separators), 4)
        assert trainer.is_captured == torch.cuda.is_available()


def test_a_block_that_cannot_be_compiled_says_so_and_runs(tmp_path):
    class Reading(Layer):
        def forward(self, x, places):
            return super().forward(x, places) if x.isfinite().all() else None

    with pytest.warns(match="blocks.0 runs uncompiled"), packed(tmp_path, Reading, compile={"blocks": True}) as trainer:
        assert_follows(trainer, plain_loop(Reference, with_separators), 2)


class Leaking(Layer):
    def forward(self, x, places):
        return super().forward(x + x.roll(1, 1) / 10, places)


class LeakingLater(Layer):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x, places):
        return super().forward(x + self.gain * x.roll(1, 1), places)


@pytest.mark.parametrize("layer", [Leaking, LeakingLater])
def test_a_layer_that_leaks_beside_attention_is_refused(tmp_path, layer):
    with pytest.raises(rhea.InputError, match="across their boundaries"):
        packed(tmp_path, layer).step()


def test_context_expert_and_pipeline_parallelism_give_the_same_run(tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text("""
import sys
from test_ops import *
from modules import DIM, VOCAB, Mlp, sample
from torch import nn

def cut(schedule):
    return {"pipeline_parallel_degree": 2, "pipeline_parallel_schedule": schedule}

meshes = [{"context_parallel_degree": 2}, {"expert_parallel_degree": 2}, cut("1F1B"), cut("ZBVZeroBubble")]
for i, (mesh, mode) in enumerate([(mesh, mode) for mesh in meshes for mode in ("none", "full")]):
    with packed(f"{sys.argv[1]}/{i}", parallelism=mesh, activation_checkpoint={"mode": mode}) as trainer:
        assert_follows(trainer, plain_loop(Reference, with_separators), 3)

def listed():
    embedding = nn.Sequential(nn.Embedding(VOCAB, DIM))
    return nn.Sequential(embedding, Mlp(), Mlp(), nn.LayerNorm(DIM), nn.Linear(DIM, VOCAB))

def unpacked(build, mesh):
    return rhea.Trainer(config(f"{sys.argv[1]}/x"), {"parallelism": mesh}, model=build, data=sample, quiet=True)

with unpacked(listed, cut("1F1B")) as trainer:
    assert_follows(trainer, plain_loop(listed), 3)

class Counting(Layer):
    def forward(self, x, places):
        return super().forward(x, places + torch.arange(x.shape[1], device=x.device)[:, None])

for layer in (LeakingLater, Counting):
    with pytest.raises(rhea.InputError, match="only a part of each"), unpacked(lambda: Staged(layer), meshes[0]) as t:
        t.step()
""")
    run_python(script, tmp_path, ranks=2)
