"""model.name: transformers. any_family.py holds it to transformers, and here takes a few of its types."""

import json

import any_family
import pytest
import rhea as package
import torch
import transformers
from any_family import SEPARATOR, assert_same_gradients, save_model, trainer_of
from helpers import edit_config, load, python
from safetensors.torch import load_file, save_file


@pytest.mark.filterwarnings("error:the model keeps")
@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "gemma4_text", "glm4_moe", "llama4_text", "nemotron_h", "falcon"])
def test_a_type_agrees_with_transformers_and_comes_back_from_an_export(tmp_path, kind):
    any_family.check(kind, tmp_path)


@pytest.mark.parametrize("kind", ["gpt2", "gemma4_text", "gpt_oss", "llama4_text", "gptj", "qwen3_next"])
def test_packed_documents_are_as_if_alone(tmp_path, kind):
    model = save_model(kind, tmp_path / "source")
    overrides = {"training.document_separator": SEPARATOR, "activation_checkpoint.mode": "full"}
    with trainer_of(tmp_path / "source", tmp_path / "run", overrides) as trainer:
        assert_same_gradients(trainer, model, by_documents=True)


def test_attention_with_dropout_keeps_documents_and_windows(tmp_path):
    model = save_model("mistral", tmp_path / "source")
    overrides = {"training.document_separator": SEPARATOR, "model.attention_dropout": 1e-12}
    with trainer_of(tmp_path / "source", tmp_path / "run", overrides) as trainer:
        assert_same_gradients(trainer, model, by_documents=True)


def test_a_recurrent_layer_is_refused_documents(tmp_path):
    save_model("lfm2", tmp_path / "source")
    trainer = trainer_of(tmp_path / "source", tmp_path / "run", {"training.document_separator": SEPARATOR})
    with pytest.raises(package.InputError, match="across their boundaries"), trainer:
        trainer.step()


def test_a_model_never_sees_later_tokens_or_places_that_it_lacks(tmp_path):
    save_model("bert", tmp_path / "encoder")
    with (
        pytest.raises(package.InputError, match="see later ones"),
        trainer_of(tmp_path / "encoder", tmp_path / "a") as t,
    ):
        t.step()
    save_model("gpt2", tmp_path / "short")
    with pytest.raises(package.InputError, match="table of 32 positions"):
        trainer_of(tmp_path / "short", tmp_path / "b", {"training.seq_len": 33})


def test_two_ranks_share_weights_experts_or_sequences(tmp_path):
    (tmp_path / "ranks.py").write_text("""
import sys
from any_family import *
folder = Path(sys.argv[1])
check("phi3", folder)
model = save_model("olmoe", folder / "olmoe")
for kind in ("expert", "context"):
    overrides = {f"parallelism.{kind}_parallel_degree": 2, "training.document_separator": SEPARATOR}
    with trainer_of(folder / "olmoe", folder / kind, overrides) as trainer:
        assert_same_gradients(trainer, model, by_documents=True)
""")
    python(tmp_path / "ranks.py", tmp_path, ranks=2)


def test_a_bare_config_starts_as_transformers_would(tmp_path):
    config = save_model("gpt_neox", tmp_path / "whole", intermediate_size=512).config
    config.save_pretrained(tmp_path / "bare")
    config.num_hidden_layers = 3
    torch.manual_seed(11)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with trainer_of(tmp_path / "bare", tmp_path / "run", {"debug.seed": 11, "model.num_hidden_layers": 3}) as trainer:
        for name, parameter in model.named_parameters():
            assert torch.equal(trainer.weight(name).cpu(), parameter), name


def test_a_folder_that_lacks_weights_is_refused(tmp_path):
    save_model("phi3", source := tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(package.InputError, match=r"lacks 1 .* model\.norm\.weight"):
        trainer_of(source, tmp_path / "run")
    (source / "model.safetensors").rename(source / "model.safetensors.incomplete")
    with pytest.raises(package.InputError, match="cannot load"):
        trainer_of(source, tmp_path / "run")


def test_an_import_that_is_not_built_in_says_which_way_it_takes(tmp_path, rhea):
    model = save_model("gpt_neox", source := tmp_path / "source")
    job = [f"--checkpoint.initial_load_path={source}", "--checkpoint.initial_load_in_hf", "--training.seq_len=16"]
    assert "Install rhea with pip" in rhea("plan", *job, status=2)
    job += [f"--job.dump_folder={tmp_path / 'run'}", "--training.mixed_precision_param=float32"]
    said = python("-m", "rhea", "generate", *job, "--ids", 5, 9, 4, "--max_new_tokens=8", "--temperature=0")
    expected = model.eval().generate(torch.tensor([[5, 9, 4]]), max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert ",".join(map(str, expected[0, 3:].tolist())) in said
    assert "model.name: transformers" in python("-m", "rhea", "plan", *job)


def test_a_folders_code_runs_only_if_the_config_asks(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = save_model("phi3", source := tmp_path / "source")
    (source / "own.py").write_text(f"""
import pathlib, transformers
pathlib.Path({str(tmp_path / "ran")!r}).touch()
class Config(transformers.Phi3Config):
    model_type = "own"
class Model(transformers.Phi3ForCausalLM):
    config_class = Config
""")
    edit_config(source, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    with pytest.raises(package.InputError, match="trust_remote_code: true"):
        trainer_of(source, tmp_path / "run")
    assert not (tmp_path / "ran").exists()
    with trainer_of(source, tmp_path / "run", {"model.trust_remote_code": True}) as trainer:
        assert_same_gradients(trainer, model)
        trainer.train()
    assert (tmp_path / "run/hf/own.py").exists()
    (tmp_path / "ran").unlink()
    saved = f"--checkpoint.initial_load_path={tmp_path / 'run'}"
    assert "trust_remote_code" in python("-m", "rhea", "generate", saved, "--ids", 1, status=2)
    python("-m", "rhea", "export", saved, f"--output={tmp_path / 'again'}")
    assert not (tmp_path / "ran").exists()


def test_a_name_on_the_hub_serves_as_a_folder(tmp_path):
    name = "distilbert/distilgpt2"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    overrides = {f"model.{kind}_pdrop": 0 for kind in ("attn", "embd", "resid")} | {"training.steps": 1}
    with trainer_of(name, tmp_path, overrides) as trainer:
        assert_same_gradients(trainer, model)
        trainer.train()
    assert load(tmp_path / "hf").config.n_positions == 1024
    assert json.loads((tmp_path / "hf/config.json").read_text())["attn_pdrop"] == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").encode("Hello") == [15496]
