"""LoRA beside peft: its gradients, its folders in both directions, and merged exports."""

import json

import peft
import pytest
import rhea as package
import torch
import torch.nn.functional as F
from any_family import BATCH, LENGTH, sample, save_model, trainer_of
from helpers import load, python
from safetensors.torch import load_file, save_file

TOKENS = sample(9, LENGTH)[0][None]


def export(folder, *arguments, status=0):
    return python("-m", "rhea", "export", f"--job.dump_folder={folder / 'run'}", *arguments, status=status)


def with_adapters(kind, folder, **settings):
    save_model(kind, folder / "base")
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **{"target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(load(folder / "base"), config)
    model.save_pretrained(folder / "adapters")
    return model


@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("llama", "llama3", {}),
        (
            "qwen2",
            "qwen2",
            {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True, "layers_to_transform": [1]},
        ),
        ("phi3", "transformers", {}),
    ],
)
def test_pefts_adapters_get_its_gradients_and_go_back_to_it(tmp_path, kind, name, settings):
    model = with_adapters(kind, tmp_path, **settings)
    tokens, labels = map(torch.stack, zip(*(sample(number, LENGTH) for number in range(BATCH)), strict=True))
    loss = F.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())
    loss.backward()
    theirs = [parameter for parameter in model.parameters() if parameter.requires_grad]

    with trainer_of(tmp_path / "adapters", tmp_path / "run", {"model.name": name, "optimizer.lr": 0.01}) as trainer:
        first = {name: trainer.weight(name).cpu() for name in trainer.parameter_names if ".lora_" in name}
        trainer.step()
        trainer.flush()
        assert trainer.metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert len(first) == len(theirs)
        for parameter in theirs:
            (ours,) = (name for name, values in first.items() if torch.equal(values, parameter))
            assert (trainer.gradient(ours).cpu() - parameter.grad).norm() < 1e-4 * parameter.grad.norm(), ours
        trainer.train()

    export(tmp_path, "--adapter", f"--output={tmp_path / 'again'}")
    trained = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "again")(TOKENS).logits
    torch.testing.assert_close(load(tmp_path / "run/hf")(TOKENS).logits, trained, rtol=0, atol=1e-4)
    assert (trained - model(TOKENS).logits).abs().max() > 0.01
    assert (
        load_file(tmp_path / "again/adapter_model.safetensors").keys()
        == load_file(tmp_path / "adapters/adapter_model.safetensors").keys()
    )


@pytest.mark.parametrize(("kind", "name"), [("qwen3_moe", "moe"), ("olmoe", "transformers"), ("gpt2", "transformers")])
def test_adapters_on_experts_and_other_matrices_are_merged(tmp_path, kind, name):
    save_model(kind, tmp_path / "base")
    overrides = {"model.name": name, "lora.rank": 2, "optimizer.lr": 0.03, "training.steps": 4}
    with trainer_of(tmp_path / "base", tmp_path / "run", overrides | {"checkpoint.enable": True}) as trainer:
        trainer.train()
    with trainer_of(
        tmp_path / "base", tmp_path / "run", overrides | {"checkpoint.enable": True, "training.steps": 5}
    ) as trainer:
        trainer.step()
        trainer.flush()
        loss = trainer.metrics["loss"]
    tokens, labels = map(torch.stack, zip(*(sample(4 * BATCH + i, LENGTH) for i in range(BATCH)), strict=True))
    merged, base = (F.cross_entropy(load(tmp_path / x)(tokens).logits.mT, labels).item() for x in ("run/hf", "base"))
    assert loss == pytest.approx(merged, rel=1e-5) and loss != pytest.approx(base, rel=1e-3)
    assert "Export without --adapter" in export(tmp_path, "--adapter", f"--output={tmp_path / 'no'}", status=2)


def test_another_base_is_refused_by_exports_and_imports(tmp_path, rhea):
    save_model("llama", tmp_path / "base")
    overrides = {"model.name": "llama3", "lora.rank": 2}
    with trainer_of(tmp_path / "base", tmp_path / "run", overrides) as trainer:
        trainer.train()
    rhea("export", "--adapter", f"--output={tmp_path / 'adapters'}")
    with trainer_of(tmp_path / "base", tmp_path / "longer", overrides | {"model.rope_theta": 20}) as trainer:
        trainer.train()
    assert "model.rope_theta" in rhea("export", f"--job.dump_folder={tmp_path / 'longer'}", "--adapter", status=2)

    tensors = load_file(tmp_path / "base/model.safetensors")
    tensors["model.norm.weight"][[0, 1]] = tensors["model.norm.weight"][[1, 0]]
    save_file(tensors, tmp_path / "base/model.safetensors")
    for more in ([], ["--adapter"]):
        assert "another base" in rhea("export", *more, f"--output={tmp_path / 'no'}", status=2)
    assert not (tmp_path / "no").exists()
    with pytest.raises(package.InputError, match="another base"):
        trainer_of(tmp_path / "adapters", tmp_path / "again", {"model.name": "llama3"})


@pytest.mark.parametrize(
    "change",
    [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"init_lora_weights": "pissa"}, {"lora_dropout": 0.1}],
)
def test_what_is_not_plain_lora_is_refused(tmp_path, change):
    with_adapters("llama", tmp_path)
    file = tmp_path / "adapters/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(package.InputError, match=next(iter(change))):
        trainer_of(tmp_path / "adapters", tmp_path / "run", {"model.name": "llama3"})
