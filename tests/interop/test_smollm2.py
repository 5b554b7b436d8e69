"""On a real model: chat data against transformers, tasks against lm-eval, and the manual's fine-tuning."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import lm_eval
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import BUILD, ROOT, load
from huggingface_hub import snapshot_download
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoTokenizer


@pytest.fixture(scope="module")
def smollm2():
    try:
        return Path(
            snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
        )
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")


def imported(folder):
    return [f"--checkpoint.initial_load_path={folder}", "--checkpoint.initial_load_in_hf", "--training.seq_len=256"]


def script(name, *arguments):
    return subprocess.run([sys.executable, ROOT / "scripts" / name, *arguments], capture_output=True, text=True)


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def conversation(*turns):
    return [{"role": role, "content": content} for role, content in turns]


CONVERSATIONS = [
    conversation(("user", "Hi"), ("assistant", "Hello."), ("user", "A café?"), ("assistant", "Über there ☕!")),
    conversation(("system", "Be brief."), ("user", "Say Hello."), ("assistant", "\n\n Hello. "), ("user", "Thanks")),
]


@pytest.mark.parametrize(("name", "marks_turns"), [("a.jsonl", False), ("a.parquet", False), ("a.jsonl", True)])
def test_chat_ids_and_masks_are_those_of_transformers(tmp_path, smollm2, name, marks_turns):
    """transformers gives masks only for a template with generation blocks, so the reference has those added."""
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    body = "{{ message['content'] + '<|im_end|>\n' }}"
    marked = "{{ '<|im_start|>' + message['role'] + '\n' }}{% if message['role'] == 'assistant' %}{% generation %}"
    template = tokenizer.chat_template.replace(
        turn, f"{marked}{body}{{% endgeneration %}}{{% else %}}{body}{{% endif %}}"
    )
    assert template != tokenizer.chat_template
    (tmp_path / "marked.jinja").write_text(template)
    records = [{"messages": messages} for messages in [*CONVERSATIONS, conversation(("user", "Anyone?"))]]
    write_jsonl(tmp_path / "a.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    options = ["--tokenizer", smollm2, "--output", tmp_path / "out", "--val-fraction=0", "--shard-tokens=10"]
    assert "--chat" in script("prepare_data.py", tmp_path / "a.jsonl", *options).stderr
    options.append(f"--chat-template={tmp_path / 'marked.jinja'}" if marks_turns else "--chat")
    assert "1 conversations have no turn" in script("prepare_data.py", tmp_path / name, *options).stderr
    for file, messages in zip(sorted((tmp_path / "out/train").glob("*.bin")), CONVERSATIONS, strict=True):
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        masked = tokenizer.apply_chat_template(messages, chat_template=template, return_assistant_tokens_mask=True)
        assert np.fromfile(file, "<u2", offset=1024).tolist() == ids == masked["input_ids"]
        assert list(Path(f"{file}.mask").read_bytes()) == masked["assistant_masks"]
        assert np.fromfile(f"{file}.ends", "<i8").tolist() == [len(ids)]


PLACES = [("France", "Paris"), ("Japan", "Tokyo"), ("Peru", "Lima"), ("Côte d'Ivoire", "Yamoussoukro")]
CITIES = [city for _, city in PLACES]
LAYOUTS = {  # lm-eval's own definition, and items of its layout.
    "hellaswag": (
        "hellaswag/hellaswag.yaml",
        [
            {
                "activity_label": "Travel",
                "ctx_a": f"[header] How to visit {land} [title] Fly to its capital.",
                "ctx_b": "she Lands" * (i % 2),
                "endings": [f"[step] in {city}.  " + "It is warm." * place for place, city in enumerate(CITIES)],
                "label": str(i),
            }
            for i, (land, _) in enumerate(PLACES)
        ],
    ),
    "arc": (
        "arc/arc_easy.yaml",
        [
            {"question": f"What is the capital of {land}?", "choices": {"text": CITIES, "label": list("1234")}}
            | {"answerKey": str(i + 1)}
            for i, (land, _) in enumerate(PLACES)
        ],
    ),
    "mmlu": (
        "mmlu/default/mmlu_global_facts.yaml",
        [
            {"question": f" Which lies in {land}? ", "subject": "global_facts", "choices": CITIES, "answer": i}
            for i, (land, _) in enumerate(PLACES)
        ],
    ),
    "lambada": ("lambada/lambada_openai.yaml", [{"text": f"The capital of {land} is {city}"} for land, city in PLACES]),
}


@pytest.mark.parametrize("shots", [0, 2])
def test_tasks_score_as_in_lm_eval(rhea, tmp_path, smollm2, shots):
    (tmp_path / "definitions").mkdir()
    for name, (definition, items) in LAYOUTS.items():
        source = write_jsonl(tmp_path / f"{name}.jsonl", items)
        options = ["--tokenizer", smollm2, f"--shots={shots}", "--output", tmp_path / "tasks" / source.name]
        assert script("prepare_task.py", source, *options).returncode == 0
        local = {
            "include": str(Path(lm_eval.__file__).parent / "tasks" / definition),
            "task": name,
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {"data_files": {"test": str(source)}, "cache_dir": str(tmp_path / "cache")},
            "fewshot_config": {"sampler": "first_n"},
        }
        splits = {"test_split": "test", "fewshot_split": "test", "training_split": None, "validation_split": None}
        (tmp_path / f"definitions/{name}.yaml").write_text(json.dumps(local | splits))
    scored = [f"--validation.tasks={tmp_path / 'tasks'}", "--training.local_batch_size=2"]
    rhea("eval", *imported(smollm2), *scored, f"--output={tmp_path / 'results.json'}", ranks=1 + shots // 2)
    ours = json.loads((tmp_path / "results.json").read_text())

    # In fp32, torch's log_softmax drops the smallest terms of its sum, which raises each token's value by some 3e-5.
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    theirs = lm_eval.simple_evaluate(
        HFLM(load(smollm2), tokenizer=tokenizer, batch_size=4, softmax_dtype="float64"),
        tasks=list(LAYOUTS),
        task_manager=TaskManager(include_path=str(tmp_path / "definitions"), include_defaults=False),
        num_fewshot=shots,
        bootstrap_iters=0,
    )
    for name in LAYOUTS:
        expected = [[response[0] for response in sample["filtered_resps"]] for sample in theirs["samples"][name]]
        np.testing.assert_allclose(ours["log_likelihoods"][name], expected, rtol=1e-5, atol=2e-4, err_msg=name)
        for metric in ("acc", "acc_norm", "perplexity"):
            if (value := theirs["results"][name].get(f"{metric},none")) is not None:
                assert ours["metrics"][f"{metric}/{name}"] == pytest.approx(value, rel=1e-4)


def test_bits_per_byte_and_sampling_match_transformers(rhea, tmp_path, smollm2):
    tokenizer, model = AutoTokenizer.from_pretrained(smollm2), load(smollm2)
    text = "A naïve café\tin 東京 ☕ opens at 9.\n\u00ad"
    (tmp_path / "a.txt").write_text(text)
    script(
        "prepare_data.py", tmp_path / "a.txt", "--tokenizer", smollm2, "--output", tmp_path / "a", "--val-fraction=0"
    )
    scored = [f"--validation.dataset_path={tmp_path / 'a/train'}", "--training.local_batch_size=1"]
    rhea("eval", *imported(smollm2), *scored, f"--output={tmp_path / 'results.json'}")
    ids = torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]])
    nats = model(ids, labels=ids).loss.item() * (ids.numel() - 1)
    bits_per_byte = nats / math.log(2) / len(text.removeprefix("A").encode())
    assert json.loads((tmp_path / "results.json").read_text())["metrics"]["val_bpb"] == pytest.approx(
        bits_per_byte, 1e-5
    )

    question = conversation(("user", "What is the capital of France?"))
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    reply = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=100)[0, len(prompt) :].tolist()
    assert reply[-1] == tokenizer.eos_token_id
    printed = rhea("generate", *imported(smollm2), "--temperature=0", "--ids", *map(str, prompt))
    assert printed.strip() == ",".join(map(str, reply))


def test_the_manuals_fine_tuning_teaches_a_reply(tmp_path, smollm2):
    for folder in (ROOT / "scripts", ROOT / "examples"):
        (tmp_path / folder.name).symlink_to(folder)
    (tmp_path / "build").symlink_to(BUILD)
    commands = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.DOTALL))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-euc", commands], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "capitals: acc" in result.stdout
    assert result.stdout.strip().endswith("Aye, the capital of Norway be Oslo.")
