import json
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

RUN = """
    --model.dim=32 --model.n_layers=1 --model.n_heads=2 --training.dataset=random --training.seq_len=8
    --training.steps=6 --metrics.enable_tensorboard --metrics.log_norm_freq=2 --checkpoint.enable
    --checkpoint.interval=3 --validation.enable --validation.dataset=random --validation.steps=1 --validation.freq=3
"""


def test_tensorboard_reads_a_resumed_run_with_each_step_once(rhea, tmp_path):
    rhea("train", *RUN.split())
    shutil.rmtree(tmp_path / "run/checkpoint/step-6")
    rhea("train", *RUN.split(), "--optimizer.lr=0.5")

    events = EventAccumulator(str(tmp_path / "run/tb")).Reload()
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    tags = {"loss": "loss_metrics/global_avg_loss", "val_loss": "validation_metrics/loss"}
    tags |= {"tokens_per_s": "throughput(tps)", "grad_norm": "grad_norm"}
    tags |= {key: key for key in lines[1] if key.startswith("track_")}
    assert len(tags) > 10
    for key, tag in tags.items():
        expected = [(line["step"], pytest.approx(line[key], rel=1e-6)) for line in lines if key in line]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected
    assert {"tflops", "memory/max_reserved(GiB)"} <= set(events.Tags()["scalars"])
