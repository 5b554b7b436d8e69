"""The validation split, parts, and going on after a kill."""

import json
import subprocess
import sys

import pytest
import token_folder
from running import SCRIPTS, prepare, read_documents, read_tokens


@pytest.mark.parametrize("words", [999, 199_999])
def test_the_validation_split_takes_its_share(tmp_path, tokenizer_file, words):
    (tmp_path / "a.txt").write_text(" is" * words)
    assert prepare(tmp_path / "a.txt", tokenizer_file, "--val-fraction=0.1").returncode == 0
    train, val = (len(read_tokens(tmp_path / "out" / name)) for name in ("train", "val"))
    assert train + val == words + 1
    assert val == pytest.approx(0.1 * words, rel=0.2)


def numbered_records(folder, files=3, records=200):
    folder.mkdir()
    documents = [f"{i} " + "is " * (i * i % 23) for i in range(files * records)]
    for file in range(files):
        lines = (json.dumps({"text": text}) + "\n" for text in documents[file * records : (file + 1) * records])
        (folder / f"{file}.jsonl").write_text("".join(lines))
    return documents


@pytest.mark.parametrize("parts", [1, 2, 4])
def test_validation_takes_whole_documents_however_the_work_is_split(tmp_path, tokenizer_file, parts):
    documents = numbered_records(tmp_path / "in")
    for part in reversed(range(parts)):
        assert not (tmp_path / "out/train").exists()
        assert prepare(tmp_path / "in", tokenizer_file, "--val-fraction=0.1", f"--part={part}/{parts}").returncode == 0
    train, val = (read_documents(tmp_path / "out" / name, tokenizer_file) for name in ("train", "val"))
    assert sorted(train + val) == sorted(documents)
    assert len("".join(val)) == pytest.approx(0.1 * len("".join(documents)), rel=0.15)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        ".tokenizer",
        ".tokenizer.json",
        "train",
        "val",
    ]


def test_parts_must_agree(tmp_path, tokenizer_file):
    numbered_records(tmp_path / "in")
    assert prepare(tmp_path / "in", tokenizer_file, "--part=0/2").returncode == 0
    assert (
        "another --val-fraction" in prepare(tmp_path / "in", tokenizer_file, "--part=1/2", "--val-fraction=.5").stderr
    )
    assert "another number of parts" in prepare(tmp_path / "in", tokenizer_file, "--part=1/3").stderr


# It takes small batches, and is killed when its files are ahead of its N-th note of progress.
DYING = """
import itertools, os, sys
sys.path.insert(0, sys.argv.pop(1))
import prepare_data, token_folder
prepare_data.BATCH_CHARACTERS, prepare_data.RUN_TOKENS = 4000, 999
last, calls, note = int(sys.argv.pop(1)), itertools.count(1), token_folder.TokenFolder.note
token_folder.TokenFolder.note = lambda *a, **k: os.kill(os.getpid(), 9) if next(calls) == last else note(*a, **k)
prepare_data.main()
"""


def prepare_until(last_note, source, output, tokenizer_file):
    options = [source, "--output", output, "--tokenizer", tokenizer_file, "--val-fraction=0.1", "--shard-tokens=5000"]
    command = [sys.executable, "-c", DYING, SCRIPTS, str(last_note), *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_killed_again_and_again_it_writes_the_same_bytes(tmp_path, tokenizer_file):
    numbered_records(tmp_path / "in")
    (tmp_path / "in/1a.jsonl").write_text("")
    (tmp_path / "in/1b.txt").write_text("the mill is open " * 20_000)
    assert prepare_until(0, tmp_path / "in", tmp_path / "whole", tokenizer_file).returncode == 0
    statuses = []
    while len(statuses) < 20 and statuses[-1:] != [0]:
        assert not (tmp_path / "out/train").exists()
        statuses.append(prepare_until(5, tmp_path / "in", tmp_path / "out", tokenizer_file).returncode)
    assert statuses.count(-9) >= 4
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_bad_line_loses_only_its_own_files_work(tmp_path, tokenizer_file):
    numbered_records(tmp_path / "in")
    good = (tmp_path / "in/2.jsonl").read_text()
    (tmp_path / "in/2.jsonl").write_text('{"text": "gone"}\n' + good + "{\n")
    assert "line 202" in prepare_until(0, tmp_path / "in", tmp_path / "out", tokenizer_file).stderr
    (tmp_path / "in/2.jsonl").write_text(good)
    (tmp_path / "in/0.jsonl").rename(tmp_path / "in/00.jsonl")
    assert "inputs have changed" in prepare_until(0, tmp_path / "in", tmp_path / "out", tokenizer_file).stderr
    (tmp_path / "in/00.jsonl").rename(tmp_path / "in/0.jsonl")
    assert "Going on after" in prepare_until(0, tmp_path / "in", tmp_path / "out", tokenizer_file).stderr
    assert prepare_until(0, tmp_path / "in", tmp_path / "whole", tokenizer_file).returncode == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_second_process_is_kept_out(tmp_path, tokenizer_file, monkeypatch):
    (tmp_path / "a.txt").write_text("last")
    monkeypatch.setattr(token_folder, "LEASE_SECONDS", 1.0)
    first = token_folder.TokenFolder(tmp_path / "out", 0, 1, {})
    assert "another process is writing" in prepare(tmp_path / "a.txt", tokenizer_file).stderr
    first.close()
    assert prepare(tmp_path / "a.txt", tokenizer_file).returncode == 0


def test_earlier_output_is_never_overwritten(tmp_path, tokenizer_file):
    (tmp_path / "a.txt").write_text("last")
    assert [prepare(tmp_path / "a.txt", tokenizer_file).returncode for _ in range(2)] == [0, 2]
