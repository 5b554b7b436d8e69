import json
import warnings

import pytest
import rhea
import torch
from tiny import BUILD, RULE, run_python, tiny

NAME = "layers.1.feed_forward.w1.weight"


class Whitening(rhea.MatrixRule, name="whitening"):
    """It has both kinds of state, a refresh, and options of two types."""

    keep: float = 1
    refresh_every: int = 2
    states = ("sum",)

    def whole_states(self, rows, columns):
        return {"gram": (rows, rows), "inverse": (rows, rows)}

    def start_state(self, batch):
        batch.state["inverse"].diagonal(0, 1, 2).fill_(1)

    def prepare(self, batch):
        total = self.keep * batch.state["sum"] + batch.gradients()
        batch.commit(batch.state["sum"], total)
        return total

    def transform(self, x, batch):
        batch.commit(batch.state["gram"], batch.state["gram"] + x @ x.mT)
        return batch.state["inverse"] @ x / batch.steps

    def refresh(self, batch):
        gram = batch.state["gram"]
        batch.state["inverse"].copy_(torch.linalg.inv(torch.eye(gram.shape[1], device=gram.device) + 100 * gram))


def test_a_rule_with_whole_state_matches_a_loop_in_pytorch_across_a_resume(tmp_path):
    settings = {"optimizer.name": "whitening", "optimizer.keep": 0.5, "optimizer.lr": 0.5, "optimizer.weight_decay": 0}
    settings["checkpoint.enable"] = True
    total, gram, inverse, weight = 0, 0, None, None
    for steps in ((1, 2), (3, 4)):
        with rhea.Trainer(tiny(tmp_path, max_norm=0), settings) as trainer:
            weight = trainer.weight(NAME) if weight is None else weight
            identity = torch.eye(len(weight), device=weight.device)
            for step in steps:
                trainer.step()
                total = 0.5 * total + trainer.gradient(NAME)
                gram = gram + total @ total.T
                weight = weight - 0.5 * (identity if inverse is None else inverse) @ total / step
                inverse = torch.linalg.inv(identity + 100 * gram) if step % 2 == 1 else inverse
                torch.testing.assert_close(trainer.weight(NAME), weight, rtol=0, atol=1e-6)
            trainer.finish()


def test_8_bit_state_is_refused_for_a_rule_that_starts_it_from_the_weights(tmp_path):
    class Anchored(Whitening, name="anchored"):
        def start_state(self, batch):
            super().start_state(batch)
            batch.state["sum"].copy_(batch.weights())

    int8 = {"optimizer.state_dtype": "int8"}
    with rhea.Trainer(tiny(tmp_path, max_norm=0), int8 | {"optimizer.name": "whitening"}) as trainer:
        trainer.step()
        total = trainer.optimizer_state(NAME)["sum"].float()
        torch.testing.assert_close(total, trainer.gradient(NAME), rtol=2**-3, atol=total.abs().max().item() * 2**-15)
    with pytest.raises(rhea.InputError, match="keeps weights in its state"):
        rhea.Trainer(tiny(tmp_path), int8 | {"optimizer.name": "anchored"})


def test_the_example_is_muon(tmp_path):
    common = {"optimizer.lr": 0.02, "optimizer.weight_decay": 0.1}
    built_in = {"optimizer.name": "muon", "optimizer.adjust_lr": "none", "optimizer.orthogonalizer": "jordan"}
    weights = []
    for rule in ({"job.plugins": RULE, "optimizer.name": "my_muon"}, built_in):
        with rhea.Trainer(tiny(tmp_path), common | rule) as trainer:
            trainer.train()
            weights.append(trainer.weight(NAME))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


def test_the_example_gives_the_bits_of_its_twin_in_cpp_on_a_mesh(tmp_path):
    config = tiny(str(tmp_path)) | {"parallelism": {"tensor_parallel_degree": 2}, "checkpoint": {"enable": True}}
    (tmp_path / "tiny.yaml").write_text(json.dumps(config))
    train = ["-m", "rhea", "train", f"--job.config_file={tmp_path / 'tiny.yaml'}", "--debug.deterministic"]
    for plugin in (RULE, BUILD / "aten_muon.so"):
        rule = [f"--job.plugins={plugin}", f"--optimizer.name={plugin.stem}"]
        run_python(*train, *rule, f"--job.dump_folder={tmp_path / plugin.stem}", ranks=4)
    ours, theirs = (rhea.load_checkpoint(tmp_path / name) for name in ("my_muon", "aten_muon"))
    assert ours[f"optimizer/my_muon/{NAME}/momentum"].any()
    for name, tensor in ours.items():
        assert torch.equal(tensor, theirs[name.replace("my_muon", "aten_muon")]), name


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_python_runs_in_two_steps_unless_it_reads_the_device(tmp_path):
    calls = []

    class Counting(rhea.MatrixRule, name="counting"):
        reads: bool = False

        def transform(self, x, batch):
            calls.append(x.sum().item() if self.reads else 0)
            return x

    for reads, expected in ((False, [1, 2, 2, 2]), (True, [1, 2, 3, 4])):
        calls.clear()
        with rhea.Trainer(tiny(tmp_path), {"optimizer.name": "counting", "optimizer.reads": reads}) as trainer:
            counts = [trainer.step() or len(calls) for _ in range(4)]
            assert [count / counts[0] for count in counts] == expected
            assert trainer.is_captured != reads


def test_a_rules_warnings_are_shown_once_and_waits_for_the_device_reach_cpp(tmp_path, capfd):
    class Noisy(rhea.MatrixRule, name="noisy"):
        def transform(self, x, batch):
            warnings.warn("my own", stacklevel=1)
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
            return x

    with pytest.warns(UserWarning, match="my own") as shown:
        rhea.Trainer(tiny(tmp_path), {"optimizer.name": "noisy", "job.device": "cpu"}).train()
    assert len(shown) == 1
    assert "synchronizing" in capfd.readouterr().err


def test_rhea_check_passes_the_example_on_every_mesh(tmp_path):
    (tmp_path / "tiny.yaml").write_text(json.dumps(tiny(str(tmp_path / "run"))))
    rule = [f"--job.plugins={RULE}", "--optimizer.name=my_muon"]
    report = run_python("-m", "rhea", "check", f"--job.config_file={tmp_path / 'tiny.yaml'}", *rule)
    assert "pipeline" in report


def test_mistakes_in_a_rule_are_named(tmp_path):
    class Forgetful(rhea.MatrixRule, name="wrong"):
        def transform(self, x, batch):
            x.mul_(2)

    class Hoarding(rhea.MatrixRule):
        def prepare(self, batch):
            self.kept = batch
            return batch.gradients()

        def finish(self, u, batch):
            return self.kept.gradients()

    with pytest.raises(rhea.InputError, match=r"transform\(\) must return a tensor"):
        rhea.Trainer(tiny(tmp_path / "a"), {"optimizer.name": "wrong"}).train()
    type("Again", (Hoarding,), {}, name="wrong")
    with pytest.raises(rhea.Error, match="only during the call"):
        rhea.Trainer(tiny(tmp_path / "b"), {"optimizer.name": "wrong"}).train()
    with pytest.raises(rhea.InputError, match=r"optimizer\.keep"):
        rhea.Trainer(tiny(tmp_path), {"optimizer.name": "whitening", "optimizer.keep": "much"})


def test_a_rule_that_would_differ_between_meshes_is_mended_or_refused_on_one_rank(tmp_path):
    class InPlace(rhea.MatrixRule, name="in_place"):
        states = ("m",)

        def prepare(self, batch):
            batch.commit(batch.state["m"], batch.gradients())
            return batch.state["m"]

        def transform(self, x, batch):
            return x.sign_()

    with rhea.Trainer(tiny(tmp_path, max_norm=0), {"optimizer.name": "in_place"}) as trainer:
        trainer.step()
        torch.testing.assert_close(trainer.optimizer_state(NAME)["m"], trainer.gradient(NAME))
    for members, message in [
        ({"transform": lambda self, x, batch: batch.state["m"]}, "cannot use the state m"),
        ({"transform": lambda self, x, batch: batch.gradients()}, "no parts of the gradients"),
        ({"prepare": lambda self, batch: batch.commit("m", batch.gradients())}, "takes a state's tensor"),
        ({"prepare": lambda self, batch: batch.commit(batch.state["m"], batch.gradients()[0])}, "of the shape"),
        ({"refresh": lambda self, batch: None}, "needs refresh_every"),
        ({"states": "m"}, "sequence of names"),
    ]:
        with pytest.raises(rhea.Error, match=message):
            type("Wrong", (InPlace,), members, name="wrong")
            with rhea.Trainer(tiny(tmp_path), {"optimizer.name": "wrong"}) as trainer:
                trainer.step()


def test_a_plugin_imports_the_files_beside_it_and_its_run_is_read_without_it(tmp_path):
    (tmp_path / "helper_of_plain.py").write_text("NAME = 'plain'")
    (tmp_path / "rule.py").write_text("import rhea, helper_of_plain as h\nclass P(rhea.MatrixRule, name=h.NAME): pass")
    settings = {"job.plugins": tmp_path / "rule.py", "optimizer.name": "plain", "checkpoint.enable": True}
    rhea.Trainer(tiny(tmp_path / "run"), settings).train()
    command = ["-m", "rhea", "generate", f"--job.config_file={tmp_path / 'run/config.yaml'}", "--job.plugins=[]"]
    ids = run_python(*command, "--ids=1", "--max_new_tokens=3", "--stop=[]").splitlines()[0]
    assert ids.count(",") == 2
