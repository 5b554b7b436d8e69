"""The models that transformers lacks, against plain PyTorch. A few steps first move the weights off their zeros."""

import json
import sys

import pytest
import torch
from helpers import BUILD, IDS, LABELS, ROOT, assert_close, gradient_step
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(ROOT / "benchmarks"))
import nanochat_peer

TOKENS = torch.tensor([IDS])
DISTANCE = torch.arange(len(IDS)).unsqueeze(1) - torch.arange(len(IDS))
WARM_UP = ["--training.dataset=random", "--training.seq_len=64", "--training.steps=4", "--optimizer.lr=0.02"]


@pytest.fixture
def train_and_differentiate(rhea, tmp_path):
    """Trains in first/, takes a gradient step from there in run/, and returns what that step logged."""

    def run(*model):
        first = [f"--job.dump_folder={tmp_path / 'first'}", "--lr_scheduler.warmup_steps=0", "--checkpoint.enable"]
        rhea("train", *model, *WARM_UP, *first)
        start = f"--checkpoint.initial_load_path={tmp_path / 'first/checkpoint/step-4'}"
        rhea("train", *model, *gradient_step(tmp_path), start)
        return json.loads((tmp_path / "run/metrics.jsonl").read_text())

    return run


def weights_in(folder):
    (file,) = folder.glob("checkpoint/step-*/*.safetensors")
    return {name.removeprefix("model/"): t for name, t in load_file(file).items() if name.startswith("model/")}


def assert_same_step(logits_of, logged, tmp_path):
    before, after = weights_in(tmp_path / "first"), weights_in(tmp_path / "run")
    leaves = {name: weight.clone().requires_grad_() for name, weight in before.items()}
    loss = F.cross_entropy(logits_of(leaves)[0], LABELS)
    loss.backward()
    assert logged["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_close({name: before[name] - after[name] for name in before}, leaves.items())


def test_nanochat(train_and_differentiate, tmp_path):
    sizes = ["--model.depth=5", "--model.head_size=32", "--model.vocab_size=259", "--model.window=9"]
    logged = train_and_differentiate(f"--job.plugins={BUILD / 'nanochat.so'}", "--model.name=nanochat", *sizes)
    assert {name: t.shape for name, t in weights_in(tmp_path / "run").items()} == nanochat_peer.shapes(5, 32, 259)

    def in_window(*heads):
        return F.scaled_dot_product_attention(*heads, attn_mask=(DISTANCE >= 0) & (DISTANCE < 9))

    turns = nanochat_peer.turns_of(len(IDS), nanochat_peer.frequencies_of(32))
    assert_same_step(lambda w: nanochat_peer.logits_of(w, TOKENS, 5, turns, in_window), logged, tmp_path)


def modded_nanogpt_logits(w):
    def linear(name, x):
        return F.linear(x, w[name + ".weight"], w[name + ".bias"])

    def norm(name, x):
        return nanochat_peer.norm(x) * w[name + ".weight"]

    frequencies = torch.tensor([1024 ** (-j / 31) if j < 32 else 0 for j in range(64)])
    turns = nanochat_peer.turns_of(len(IDS), frequencies)
    x = norm("embedding_norm", F.embedding(TOKENS, w["tok_embeddings.weight"]))
    for layer in ("layers.0.", "layers.1."):
        n = norm(layer + "attention_norm", x)
        q, k, v = (linear(f"{layer}attention.w{letter}", n).unflatten(2, (2, 128)) for letter in "qkv")
        q, k = (nanochat_peer.rotate(nanochat_peer.norm(part), turns) for part in (q, k))
        scores = (0.12 * torch.einsum("bihd,bjhd->bhij", q, k)).masked_fill(DISTANCE < 0, -torch.inf)
        x = x + linear(layer + "attention.wo", torch.einsum("bhij,bjhd->bihd", scores.softmax(3), v).flatten(2))
        hidden = linear(layer + "feed_forward.w1", norm(layer + "ffn_norm", x))
        x = x + linear(layer + "feed_forward.w2", hidden.relu() ** 2)
    z = linear("output", norm("norm", x))
    return 15 * z / (z**2 + 225).sqrt()


def test_modded_nanogpt(train_and_differentiate, tmp_path):
    sizes = ["--model.n_layers=2", "--model.n_heads=2", "--model.vocab_size=259"]
    assert_same_step(modded_nanogpt_logits, train_and_differentiate("--model.name=modded_nanogpt", *sizes), tmp_path)


def with_predictors(folder):
    """transformers' model, with the two predictors' blocks as its third and fourth layer, and their other weights."""
    model = AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=4, dtype=torch.float32)
    own = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
    stored = load_file(folder / "model.safetensors")
    assert torch.equal(stored["model.layers.3.shared_head.head.weight"], stored["lm_head.weight"])
    names = [f"model.layers.{layer}.{name}.weight" for layer in (2, 3) for name in own]
    return model, dict(model.named_parameters()) | {name: stored[name].requires_grad_() for name in names}


def test_multi_token_prediction(train_and_differentiate, rhea, tmp_path):
    sizes = ["--model.dim=64", "--model.n_layers=2", "--model.n_mtp_layers=2", "--model.vocab_size=259"]
    model = ["--model.name=deepseek_v3", *sizes, "--model.balance_loss_coeff=0", "--checkpoint.last_save_in_hf"]
    logged = train_and_differentiate(*model)
    model, w = with_predictors(tmp_path / "first/hf")
    trunk = model.model

    def run_layers(layers, x):
        length = x.shape[1]
        rope = trunk.rotary_emb(x, torch.arange(length).unsqueeze(0))
        for layer in layers:
            x = layer(x, attention_mask=(DISTANCE >= 0)[None, None, :length, :length], position_embeddings=rope)
        return x

    def norm(name, x):
        return F.rms_norm(x, (64,), w[name + ".weight"], 1e-6)

    hidden = trunk.norm(run_layers(trunk.layers[:2], trunk.embed_tokens(TOKENS)))
    losses = [F.cross_entropy(model.lm_head(hidden)[0], LABELS)]
    for k in (1, 2):
        name = f"model.layers.{1 + k}."
        both = [norm(name + "enorm", trunk.embed_tokens(TOKENS[:, k:])), norm(name + "hnorm", hidden[:, :-1])]
        joined = F.linear(torch.cat(both, 2), w[name + "eh_proj.weight"])
        hidden = norm(name + "shared_head.norm", run_layers([trunk.layers[1 + k]], joined))
        losses.append(F.cross_entropy(model.lm_head(hidden)[0], LABELS[k:], reduction="sum") / len(IDS))
    (losses[0] + 0.3 * (losses[1] + losses[2]) / 2).backward()
    assert [logged["loss"], logged["mtp_loss"]] == pytest.approx([losses[0].item(), sum(losses[1:]).item()], rel=1e-5)
    after = with_predictors(tmp_path / "run/hf")[1]
    assert_close({name: (w[name] - after[name]).detach() for name in w}, w.items())

    again = [f"--job.dump_folder={tmp_path / 'again'}", f"--checkpoint.initial_load_path={tmp_path / 'first/hf'}"]
    rhea("train", *gradient_step(tmp_path), *again, "--checkpoint.initial_load_in_hf")
    assert json.loads((tmp_path / "again/metrics.jsonl").read_text())["mtp_loss"] == pytest.approx(logged["mtp_loss"])

    for count, warning in [(0, "are left out"), (3, "keep their initial values")]:
        other = [again[1], f"--job.dump_folder={tmp_path / str(count)}", f"--model.n_mtp_layers={count}"]
        assert warning in rhea("train", *gradient_step(tmp_path), *other, "--checkpoint.initial_load_in_hf")
        assert json.loads((tmp_path / f"{count}/metrics.jsonl").read_text())["loss"] == pytest.approx(logged["loss"])
