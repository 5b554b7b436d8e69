import json
import re

import pytest
from running import run


def test_plot_prints_the_final_mean(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("".join(f'{{"step": {n}, "loss": {n}}}\n' for n in range(1, 5)) + '{"st')
    assert run("plot.py", tmp_path, "--window=2", "--output", tmp_path / "a.png").stdout.endswith("3.5000\n")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "it has step, loss" in run("plot.py", tmp_path, "--metric=mfu").stderr


def logged(folder, records):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder


@pytest.mark.parametrize(
    ("metric", "steps", "values", "figure"),
    [
        ("loss", [1, 2, 3], [4, 3, 2], "3.0000"),
        ("val_loss", [1, 2, 3], [4, 3, 2], "2.0000"),
        ("acc/arc", [1, 2], [0.25, 0.5], "0.5000"),
        ("lr", [1], [3e-5], "3e-05"),
        ("grad_norm", [1, 2, 3], [4, None, 2], "3.0000"),
        ("loss", [1, 2, 3], [4, 3, None], "nan"),
        ("loss", [1, 2, 3, 4, 2], [4, 9, 9, 9, 2], "3.0000"),  # It went back to step 1.
    ],
)
def test_the_figure_is_what_the_run_ended_on(tmp_path, metric, steps, values, figure):
    folder = logged(tmp_path / "a", [{"step": step, metric: value} for step, value in zip(steps, values, strict=True)])
    assert run("plot.py", folder, "--metric", metric, "--output", tmp_path / "a.svg").stdout == f"a\t{figure}\n"


def test_an_occasional_metric_is_not_averaged(tmp_path):
    folder = logged(
        tmp_path / "a", [{"step": n, "loss": 1} | ({"mine": n} if n % 4 == 0 else {}) for n in range(1, 10)]
    )
    assert run("plot.py", folder, "--metric=mine", "--output", tmp_path / "a.svg").stdout == "a\t8.0000\n"


def test_names_are_drawn_as_they_are_and_tell_the_runs_apart(tmp_path):
    names = ["_base", "a/run", "b/run", "$x$"]
    runs = [logged(tmp_path / name, [{"step": 1 + (name == "$x$"), "cost $^$": 2}]) for name in names]
    runs[1] /= "metrics.jsonl"
    assert run("plot.py", *runs, "--metric=cost $^$", "--output", tmp_path / "a.svg").returncode == 0
    legend = re.findall(r"<!-- (.*): 2\.000 at step (\d) -->", (tmp_path / "a.svg").read_text())
    assert legend == list(zip(names, "1112", strict=True))
