import copy
import functools
import json
import re
import warnings

import pytest
import rhea
import torch
from modules import DIM, VOCAB, Awkward, Mlp, Plain, Skipping, assert_follows, config, plain_loop, sample
from rhea import deferred_init
from tiny import ROOT, run_python
from torch import nn

LOOPED = ROOT / "examples/python/looped.py"


def trainer_of(build, folder, overrides=None, **more):
    return rhea.Trainer(config(folder), overrides, model=build, data=sample, quiet=True, **more)


@pytest.mark.parametrize("mode", ["none", "full"])
@pytest.mark.parametrize("build", [Plain, Awkward])
def test_a_module_follows_a_plain_loop(tmp_path, build, mode):
    with trainer_of(build, tmp_path, {"activation_checkpoint.mode": mode}) as trainer:
        assert_follows(trainer, plain_loop(build), 5)
        assert trainer.is_captured == torch.cuda.is_available()


def test_it_does_so_on_two_ranks_and_resumes_on_one(tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text("""
import functools, sys, rhea
from modules import *
for i, (build, overrides) in enumerate([
    (Awkward, {"checkpoint.enable": True}),
    (Awkward, {"activation_checkpoint.mode": "full", "training.local_batch_size": 1}),
    (Awkward, {"parallelism.data_parallel_replicate_degree": 2}),
    (functools.partial(Plain, Skipping), {"training.local_batch_size": 1}),
]):
    with rhea.Trainer(config(f"{sys.argv[1]}/{i}"), overrides, model=build, data=sample, quiet=True) as trainer:
        assert_follows(trainer, plain_loop(build), 3)
        trainer.finish()
from test_modules import pytest, trainer_of, with_batch_norm
with pytest.raises(rhea.InputError, match="buffer layers.0.norm.running_mean by the data"):
    with trainer_of(with_batch_norm, f"{sys.argv[1]}/norm") as trainer:
        trainer.step()
for kind in ("tensor", "expert", "pipeline"):
    try:
        rhea.Trainer(config(f"{sys.argv[1]}/no"), {f"parallelism.{kind}_parallel_degree": 2}, model=Plain, data=sample)
        sys.exit(kind)
    except rhea.InputError as error:
        assert f"{kind}_parallel_degree 2" in str(error), error
""")
    run_python(script, tmp_path, ranks=2)
    saved = rhea.load_checkpoint(tmp_path / "0")
    tied = {"head.weight", "layers.2.up.weight"}
    assert {name[6:] for name in saved if name.startswith("model/")} == set(Awkward().state_dict()) - tied
    loop = plain_loop(Awkward)
    for _ in range(3):
        next(loop)
    with trainer_of(Awkward, tmp_path / "0", {"checkpoint.enable": True}) as resumed:
        assert_follows(resumed, loop, 2)


@pytest.mark.parametrize(
    ("dtype", "float8", "tolerance"), [("bfloat16", False, 0.02), ("float16", False, 0.003), ("bfloat16", True, 0.1)]
)
def test_lower_precisions_stay_close(tmp_path, dtype, float8, tolerance):
    overrides = {"training.mixed_precision_param": dtype, "training.float8": float8, "grad_scaler.init_scale": 64}
    _, module = next(plain_loop(Plain))
    with trainer_of(Plain, tmp_path, overrides) as trainer:
        trainer.step()
        errors = [(trainer.gradient(n).cpu() - p.grad).norm() / p.grad.norm() for n, p in module.named_parameters()]
    assert tolerance / 20 < max(errors) < tolerance


def test_roles_give_muon_the_matrices_and_fp32_parameters_stay_so(tmp_path):
    seen = set()

    class Mixed(Mlp):
        def __init__(self):
            super().__init__()
            self.bfloat16()
            self.decay = nn.Parameter(torch.ones(DIM, 4))

        def forward(self, x):
            seen.add((self.decay.dtype, self.up.weight.dtype))
            return super().forward(x) * self.decay.mean(1)

    settings = config(tmp_path, mixed_precision_param="bfloat16") | {"optimizer": {"name": "muon"}}
    with rhea.Trainer(settings, model=lambda: Plain(Mixed), data=sample, quiet=True) as trainer:
        trainer.step()
        of_muon = {name for name in trainer.parameter_names if "momentum" in trainer.optimizer_state(name)}
    assert of_muon == {f"layers.{i}.{name}.weight" for i in (0, 1) for name in ("up", "down")}
    assert seen == {(torch.float32, torch.bfloat16)}


class Oddly(nn.Module):
    """It is initialised in many ways, and one of its tensors is no parameter."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(200, 100)
        self.scaled = nn.Parameter(torch.randn(100, 200).T * 0.02 + self.first.bias.detach())
        self.twin = copy.deepcopy(self.first)
        self.experts = nn.Parameter(torch.empty(150, 20, 20))
        self.table = torch.outer(torch.arange(300.0), torch.rand(100)).cos()
        self.by_numpy = nn.Parameter(torch.tensor(torch.ones(200, 100).numpy() * 3))
        self.apply(lambda part: isinstance(part, nn.Linear) and nn.init.trunc_normal_(part.weight, std=0.1))
        nn.init.orthogonal_(self.twin.weight)
        with torch.no_grad():
            for expert in self.experts:
                expert.uniform_()
            self.first.weight[3].zero_()
            self.first.weight /= self.first.weight.norm().item()
        self.last = nn.Parameter(torch.rand(3))


def test_deferred_values_are_the_modules_own():
    torch.manual_seed(3)
    own = Oddly()
    state = torch.get_rng_state()
    module, recording = deferred_init.build_deferred(Oddly, 3, draws=True)
    for name, parameter in module.named_parameters():
        assert torch.equal(recording.values(parameter), own.get_parameter(name)), name
    assert torch.equal(module.table, own.table)
    assert torch.equal(torch.get_rng_state(), state)


def test_building_takes_no_memory_for_the_parameters():
    import psutil

    def build():
        return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(50)))

    deferred_init.build_deferred(Oddly, 0, draws=True)
    before = psutil.Process().memory_info().rss
    module, recording = deferred_init.build_deferred(build, 0, draws=True)
    assert psutil.Process().memory_info().rss - before < 50e6  # They have 210 MB.
    assert recording.values(module[-1].weight).std().item() == pytest.approx((3 * 1024) ** -0.5, rel=0.01)


def variant(forward):
    return type("Variant", (Plain,), {"forward": forward})


def rebinding():
    module = variant(lambda s, t: (setattr(s, "calls", s.calls + 1), Plain.forward(s, t))[1])()
    module.register_buffer("calls", torch.zeros(()))
    return module


def with_parameter(values, forward):
    def build():
        module = variant(forward)()
        module.extra = nn.Parameter(values.clone())
        return module

    return build


def changed(change):
    def build():
        change(module := Plain())
        return module

    return build


def with_batch_norm():
    class Normed(Mlp):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(DIM)

        def forward(self, x):
            return super().forward(self.norm(x.mT).mT)

    return Plain(Normed)


def checkpointed(self, tokens):
    return self.output(torch.utils.checkpoint.checkpoint(self.layers, self.embedding(tokens), use_reentrant=False))


ONE_MODULE = Plain()


@pytest.mark.parametrize(
    ("build", "more", "words"),
    [
        (ONE_MODULE, {}, "a function that builds"),
        (lambda: ONE_MODULE, {}, "a new module each time"),
        (lambda: None, {}, "must return an nn.Module"),
        (Mlp, {}, "head="),
        (Plain, {"head": "outptu"}, "embedding, layers, output"),
        (variant(lambda s, t: Plain.forward(s, t).relu()), {}, "does more to the result of output"),
        (
            variant(lambda s, t: Plain.forward(s, t) + s.embedding(t).sum(2, True) * torch.arange(VOCAB).to(t)),
            {},
            "output",
        ),
        (variant(lambda s, t: Plain.forward(s, t.T).transpose(0, 1)), {}, "output"),
        (variant(lambda s, t: s.output(s.layers[0].up(s.embedding(t)))), {}, "outside the forward.. of its block"),
        (variant(lambda s, t: s.output(s.embedding(t) * s.layers[0].down.bias)), {}, "layers.0.down.bias is used"),
        (variant(lambda s, t: Plain.forward(s, t).tanh() if s.training else Plain.forward(s, t)), {}, "in evaluation"),
        (with_parameter(torch.ones(()), lambda s, t: Plain.forward(s, t) * s.extra), {}, "result of output"),
        (with_parameter(torch.zeros(VOCAB), lambda s, t: Plain.forward(s, t) + s.extra), {}, "the head's own"),
        (variant(lambda s, t: ((z := Plain.forward(s, t)) + z.detach()) / 2), {}, "does more to the result"),
        (variant(lambda s, t: (Plain.forward(s, t), s.embedding.weight.square().mean())), {}, "auxiliary loss"),
        (variant(lambda s, t: s.output(s.embedding(t)[:, -1:])), {}, "not only the last"),
        (variant(checkpointed), {}, "torch.utils.checkpoint"),
        (changed(lambda m: m.layers[0].up.weight.register_hook(torch.neg)), {}, "up.weight has a gradient hook"),
        (changed(lambda m: setattr(m.embedding, "max_norm", 1.0)), {}, "changes its parameter embedding.weight"),
        (changed(lambda m: m.output.requires_grad_(False)), {}, "training.freeze"),
        (changed(lambda m: nn.utils.parametrizations.weight_norm(m.output)), {}, "parametrization"),
        (with_batch_norm, {"overrides": {"activation_checkpoint.mode": "full"}}, "changes its buffer layers.0.norm"),
        (rebinding, {}, "replaces its buffer calls"),
        (Plain, {"overrides": {"training.document_separator": 1}}, "boundaries"),
    ],
)
def test_what_would_be_another_model_is_refused(tmp_path, build, more, words):
    with pytest.raises(rhea.InputError, match=words):
        trainer_of(build, tmp_path, **more).step()


class Whole(Plain):
    """It needs its full length, has a complex buffer and a frozen matrix, and scales its logits by a buffer."""

    def __init__(self):
        super().__init__()
        self.places, self.output = nn.Parameter(torch.zeros(24, DIM)), nn.Linear(DIM, VOCAB, bias=False)
        self.register_buffer("turns", torch.polar(torch.ones(DIM), torch.rand(DIM)))
        self.register_buffer("scale", torch.tensor(0.5))
        self.layers[0].requires_grad_(False)

    def forward(self, tokens):
        return self.output(self.layers((self.embedding(tokens) + self.places) * self.turns.imag)) * self.scale


def test_a_module_may_need_its_full_length(tmp_path):
    with trainer_of(Whole, tmp_path, {"training.seq_len": 24}) as trainer:
        assert_follows(trainer, plain_loop(Whole, lambda number, _: sample(number, 24)), 3)
        trainer.finish()
    assert rhea.load_checkpoint(tmp_path).shapes["model/turns"] == (DIM, 2)


def test_reading_a_parameter_again_takes_no_more_memory(tmp_path):
    addresses = []

    class Rereading(Mlp):
        def forward(self, x):
            reads = [self.up.weight for _ in range(3)]
            addresses.append({read.data_ptr() for read in reads})
            return super().forward(x)

    with trainer_of(functools.partial(Plain, Rereading), tmp_path, {"compile.blocks": False}) as trainer:
        trainer.step()
    assert {len(distinct) for distinct in addresses} == {1}


@pytest.mark.parametrize("compiles", [False, True])
def test_a_module_that_reads_values_trains_uncaptured(tmp_path, compiles):
    build = functools.partial(Plain, Skipping)
    overrides = {"compile.blocks": compiles}
    with warnings.catch_warnings(record=True) as caught, trainer_of(build, tmp_path, overrides) as trainer:
        warnings.simplefilter("always")
        assert_follows(trainer, plain_loop(build), 3)
        assert not trainer.is_captured
    names_the_line = any(re.search(r"layers.0, line \d+ of .*modules.py", str(warning.message)) for warning in caught)
    assert names_the_line == torch.cuda.is_available()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_triton_kernel_runs_inside_the_graph(tmp_path):
    from triton_block import Squaring

    weights = []
    for graph in (True, False):
        overrides = {"compile.cuda_graph": graph, "training.mixed_precision_param": "bfloat16"}
        with trainer_of(lambda: Plain(Squaring), tmp_path / str(graph), overrides) as trainer:
            trainer.train()
            assert trainer.is_captured == graph
            weights.append(trainer.weight("layers.0.up.weight"))
    assert torch.equal(*weights)


def test_a_named_model_has_options_and_serves_the_commands(tmp_path):
    job = [f"--job.plugins={LOOPED}", f"--job.dump_folder={tmp_path}", "--model.name=looped", "--model.dim=64"]
    job += ["--training.seq_len=16", "--training.dataset=random", "--training.steps=2", "--model.loops=2"]
    plan = run_python("-m", "rhea", "plan", *job, "--world_size=4")
    assert "all-gather" in plan
    run_python(
        "-m", "rhea", "train", *job, "--validation.enable", "--validation.dataset=random", "--validation.steps=1"
    )
    assert "val_loss" in json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert rhea.load_checkpoint(tmp_path).config["model"]["loops"] == 2
