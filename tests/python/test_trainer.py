import contextlib
import json
import multiprocessing
import os
import re
import shutil
import signal
import threading
import warnings

import numpy as np
import pytest
import rhea
import tomllib
import torch
import yaml
from safetensors.torch import load_file
from tiny import ROOT, run_python, tiny

NAME = "layers.0.attention.wq.weight"


def test_a_step_is_adamw_on_the_tensors_that_python_sees(tmp_path):
    settings = {"optimizer.lr": 0.01, "optimizer.eps": 1e-6, "optimizer.weight_decay": 0.1, "grad_scaler.enable": True}
    with rhea.Trainer(tiny(tmp_path, max_norm=0), settings, quiet=True) as trainer:
        weight = torch.nn.Parameter(trainer.weight(NAME))
        betas = [trainer.config["optimizer"][key] for key in ("beta1", "beta2")]
        reference = torch.optim.AdamW([weight], lr=0.01, betas=betas, eps=1e-6, weight_decay=0.1)
        for _ in range(3):
            trainer.step()
            weight.grad = trainer.gradient(NAME)
            reference.step()
        torch.testing.assert_close(trainer.weight(NAME), weight.data)
        gradients = torch.cat([trainer.gradient(name).flatten() for name in trainer.parameter_names])
        assert gradients.norm().item() == pytest.approx(trainer.metrics["grad_norm"], rel=1e-5)
        expected = reference.state[weight]["exp_avg"]
        assert any(torch.allclose(state, expected) for state in trainer.optimizer_state(NAME).values())
    with pytest.raises(rhea.Error, match="closed"):
        trainer.step()


def test_a_sweep_is_a_loop_and_callbacks_and_data_are_python(tmp_path):
    class Watcher(rhea.Callback):
        def after_step(self, trainer):
            trainer.report("norm", trainer.weight(NAME).norm().item())

        def on_metrics(self, metrics):
            self.last = metrics

    def counting(sample, length):
        tokens = (sample + torch.arange(length + 1)) % 7
        return tokens[:-1].tolist(), tokens[1:].numpy()

    losses = []
    for lr in (0, 0.01):  # In one folder, which the first trainer must have let go of.
        watcher = Watcher()
        last = rhea.Trainer(tiny(tmp_path, steps=30), {"optimizer.lr": lr}, data=counting, callbacks=[watcher]).train()
        assert last == watcher.last == json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
        assert last["norm"] > 0
        losses.append(last["loss"])
    assert losses[0] > 3 > 0.5 > losses[1]


def test_values_go_in_and_come_out_as_numbers(tmp_path):
    settings = {"training.steps": np.int64(1), "optimizer": {"lr": torch.tensor(1e-5, dtype=torch.double)}}
    settings |= {"job.description": "1e-05", "checkpoint.enable": np.True_, "metrics.norm_parameters": "[wq]"}
    settings |= {
        "training.data_seed": None,
        "optimizer.groups": ({"pattern": "none|wq", "lr_scheduler": {"min_lr_factor": 1e-6}},),
    }
    with rhea.Trainer(tiny(tmp_path), settings) as trainer:
        assert trainer.train()["step"] == 1
        for config in (trainer.config, rhea.load_checkpoint(tmp_path).config):
            assert (config["optimizer"]["lr"], config["job"]["description"]) == (1e-5, "1e-05")
        written = yaml.safe_load((tmp_path / "config.yaml").read_text())
        assert json.dumps(written) == json.dumps(trainer.config)
        assert written["metrics"]["norm_parameters"] == ["[wq]"]
        assert written["optimizer"]["groups"][0]["lr_scheduler"] == {"min_lr_factor": 1e-6}
        assert [type(written["training"][key]) for key in ("max_norm", "steps")] == [float, int]
        last = trainer.metrics
        with pytest.raises(rhea.InputError, match="logs loss itself"):
            trainer.report("loss", 1)
    assert rhea.Trainer(tiny(tmp_path), settings).train() == last
    with pytest.raises(rhea.InputError, match=r"job\.dump_folder must be text"):
        rhea.Trainer(tiny(tmp_path), {"job.dump_folder": None})
    with pytest.raises(rhea.InputError, match=r"optimizer\.lr has a set"):
        rhea.Trainer(tiny(tmp_path), {"optimizer.lr": {1}})


def test_a_loop_of_ones_own_saves_at_a_signal(tmp_path):
    trainer = rhea.Trainer(tiny(tmp_path, steps=50), {"checkpoint.enable": True})
    with pytest.raises(SystemExit), trainer.stopping_on_signals():
        while not trainer.is_done:
            trainer.step()
            os.kill(os.getpid(), signal.SIGUSR1)
        trainer.finish()
    assert rhea.load_checkpoint(tmp_path).step == trainer.steps_taken < 5


def test_errors_are_exceptions_and_lose_no_step(tmp_path):
    with pytest.raises(rhea.InputError, match='Did you mean "lr"'):
        rhea.Trainer(tiny(tmp_path), {"optimizer.lrr": 1})
    with pytest.raises(rhea.InputError, match="12 integers"):
        rhea.Trainer(tiny(tmp_path), data=lambda sample, length: ([1], [1])).train()
    with pytest.raises(rhea.InputError, match="gave 12 values in place of that pair"):
        rhea.Trainer(tiny(tmp_path / "no labels"), data=lambda sample, length: [1] * length).train()

    class Failing(rhea.Callback):
        def after_step(self, trainer):
            assert trainer.steps_taken < 3, "mine"

    def short(sample, length):
        return [[1] * length, [2] * length] if sample < 8 else 1 / 0

    for error, step, parts in [
        (AssertionError, 3, {"callbacks": [Failing()]}),
        (ZeroDivisionError, 2, {"data": short}),
    ]:
        with pytest.raises(error):
            rhea.Trainer(tiny(tmp_path / str(step)), {"checkpoint.enable": True}, **parts).train()
        assert rhea.load_checkpoint(tmp_path / str(step)).step == step


def test_a_step_past_the_end_draws_a_warning(tmp_path):
    with rhea.Trainer(tiny(tmp_path), {"training.steps": 2}, quiet=True) as trainer:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*is past")
            trainer.step()
            trainer.step()
        with pytest.warns(UserWarning, match="past training.steps"):
            trainer.step()
        assert trainer.steps_taken == 3


@pytest.mark.parametrize("under_nohup", [False, True])
def test_a_hangup_saves_and_stops_unless_it_is_ignored(tmp_path, under_nohup):
    trainer = rhea.Trainer(tiny(tmp_path), {"checkpoint.enable": True, "training.steps": 8})
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if under_nohup else signal.SIG_DFL)
    with contextlib.nullcontext() if under_nohup else pytest.raises(SystemExit), trainer.stopping_on_signals():
        signal.raise_signal(signal.SIGHUP)
        while not trainer.is_done:
            trainer.step()
        trainer.finish()
    signal.signal(signal.SIGHUP, before)
    assert (rhea.load_checkpoint(tmp_path).step == 8) == under_nohup


def test_a_hugging_face_folder_is_named_as_one(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(rhea.InputError, match="It is a Hugging Face folder"):
        rhea.load_checkpoint(tmp_path)


@pytest.fixture
def ctrl_c():
    """A process that a shell starts in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("saves", [False, True])
def test_ctrl_c_ends_the_loop_and_saves_if_it_can(tmp_path, saves):
    class Impatient(rhea.Callback):
        def after_step(self, trainer):
            if trainer.steps_taken == 3:
                os.kill(os.getpid(), signal.SIGINT)

    trainer = rhea.Trainer(tiny(tmp_path, steps=50), {"checkpoint.enable": saves}, callbacks=[Impatient()])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert 3 <= trainer.steps_taken <= 5
    assert not saves or rhea.load_checkpoint(tmp_path).step == trainer.steps_taken
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


SWEEP = """
import sys, rhea, tiny
for tp in (1, 2):
    settings = {"checkpoint.enable": True, "parallelism.tensor_parallel_degree": tp, "optimizer.eps": 1e-4}
    rhea.Trainer(tiny.tiny(f"{sys.argv[1]}/{tp}"), settings).train()
"""


def test_under_torchrun_checkpoints_of_any_mesh_hold_the_one_process_run(tmp_path):
    (tmp_path / "sweep.py").write_text(SWEEP)
    run_python(tmp_path / "sweep.py", tmp_path, ranks=2)
    alone = rhea.Trainer(tiny(tmp_path / "alone"), {"optimizer.eps": 1e-4})
    alone.train()
    for tp in (1, 2):
        checkpoint = rhea.load_checkpoint(tmp_path / str(tp))
        assert (checkpoint.step, checkpoint.config["parallelism"]["tensor_parallel_degree"]) == (4, tp)
        for name in alone.parameter_names:
            torch.testing.assert_close(checkpoint[f"model/{name}"], alone.weight(name).cpu())
        for name, state in alone.optimizer_state(NAME).items():
            torch.testing.assert_close(checkpoint[f"optimizer/adamw/{NAME}/{name}"], state.cpu())


def test_a_checkpoint_of_the_first_format_opens():
    folder = ROOT / "tests/data/checkpoint_v1/step-3"
    checkpoint = rhea.load_checkpoint(folder)
    shards = [load_file(file) for file in sorted(folder.glob("*.safetensors"))]
    assert checkpoint.step == 3
    for name, whole in checkpoint.items():
        pieces = torch.cat([shard[name].flatten() for shard in shards if name in shard])
        assert torch.equal(whole.flatten().sort().values, pieces.sort().values)
    assert checkpoint.get("nothing") is None
    with pytest.raises(rhea.InputError, match="nowhere"):
        rhea.load_checkpoint("nowhere")


def test_a_resumed_run_goes_on_in_its_wandb_run(tmp_path):
    (tmp_path / "tiny.yaml").write_text(json.dumps(tiny(str(tmp_path / "run"))))
    command = ["-m", "rhea", "train", f"--job.config_file={tmp_path / 'tiny.yaml'}", "--metrics.enable_wandb"]
    for options in (["--checkpoint.enable"], ["--checkpoint.enable", "--training.steps=6"]):
        run_python(*command, *options, WANDB_MODE="offline")
    (tmp_path / "run/checkpoint").rename(tmp_path / "kept")  # So the next run starts afresh.
    run_python(*command, "--training.steps=1", WANDB_MODE="offline")
    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert files[0].name == files[1].name != files[2].name
    steps = [re.findall(rb"\x12\x04step\x82\x01\x01(\d)", file.read_bytes()) for file in files]  # Its protobuf records.
    assert [b"".join(dict.fromkeys(found)) for found in steps] == [b"1234", b"56", b"1"]


def test_a_failed_run_fails_in_wandb_whose_own_variables_win(tmp_path):
    (tmp_path / "tiny.yaml").write_text(json.dumps(tiny(str(tmp_path / "run"), steps=8)))
    command = ["-m", "rhea", "train", f"--job.config_file={tmp_path / 'tiny.yaml'}", "--metrics.enable_wandb"]
    variables = {"WANDB_MODE": "offline", "WANDB_RUN_ID": "mine", "WANDB_DIR": str(tmp_path)}
    run_python(*command, "--optimizer.lr=1e9", status=1, **variables)
    from wandb.proto.wandb_internal_pb2 import Record

    raw, place, records = next(tmp_path.glob("wandb/*/run-mine.wandb")).read_bytes(), 7, []
    assert len(raw) < 32768, "one block, in which each record follows its checksum, length and kind"
    while place < len(raw):
        size = int.from_bytes(raw[place + 4 : place + 6], "little")
        records.append(Record.FromString(raw[place + 7 : (place := place + 7 + size)]))
    assert sum(record.HasField("history") for record in records) == 8
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1]


def test_a_signal_cuts_validation_short_and_a_forked_child_keeps_nothing(tmp_path):
    def signalling(sample, length):
        if sample == 0:
            pools.append(multiprocessing.get_context("fork").Pool(1))
            threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM]).start()
        return [1] * length, [2] * length

    pools = []
    endless = {"validation": {"enable": True, "dataset": "random", "steps": 1 << 24, "freq": 1}}
    with pytest.raises(SystemExit), rhea.Trainer(tiny(tmp_path), endless, data=signalling) as trainer:
        trainer.train()
    assert rhea.load_checkpoint(tmp_path).step == 1
    rhea.Trainer(tiny(tmp_path)).close()
    pools[0].terminate()  # It waits until SIGTERM has ended the child.


HANGING = """
import sys, time, rhea, tiny
def data(sample, length):
    time.sleep(1000 * (sample == 31))
    return [1] * length, [2] * length
rhea.Trainer(tiny.tiny(sys.argv[1], steps=20), {"comm.train_timeout_seconds": 1}, data=data).train()
"""


def test_a_rank_that_hangs_in_python_ends_the_job(tmp_path):
    (tmp_path / "job.py").write_text(HANGING)
    assert "a rank has died or stalled" in run_python(tmp_path / "job.py", tmp_path, ranks=2, status=1)


def test_the_command_prepares_trains_and_generates_text(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["</s>", "the", "mill", "is", "open"]
    tokenizer = Tokenizer(models.WordLevel(dict(zip(words, range(5), strict=True)), unk_token="the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.jsonl").write_text('{"text": "the mill is open"}\n' * 99)
    run_python("-m", "rhea", "prepare", tmp_path / "a.jsonl", "--tokenizer", tmp_path, "--output", tmp_path / "data")
    config = tiny(tmp_path / "run", dataset="files", dataset_path=tmp_path / "data/train", steps=40)
    rhea.Trainer(config, {"checkpoint.enable": True, "optimizer.lr": 0.01}).train()
    sampling = [f"--job.dump_folder={tmp_path / 'run'}", "--prompt=the mill", "--temperature=0"]
    assert run_python("-m", "rhea", "generate", *sampling).endswith("the mill is open\n")  # By the data's tokenizer.
    shutil.rmtree(tmp_path / "data")
    sampling += [f"--model.hf_assets_path={tmp_path}", "--stop=0"]
    assert run_python("-m", "rhea", "generate", *sampling).endswith("the mill is open\n")
    assert "a.png" in run_python("-m", "rhea", "plot", tmp_path / "run", "--output", tmp_path / "new/a.png")
    assert "Did you mean" in run_python("-m", "rhea", "trian", status=2)


def test_the_package_needs_what_the_scripts_do():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {line for line in (ROOT / "scripts/requirements.txt").read_text().splitlines() if line[0] != "#"} < set(
        needs
    )
