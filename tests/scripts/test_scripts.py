import bz2
import csv
import gzip
import json
import lzma
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SCRIPTS = Path(__file__).parents[2] / "scripts"
DOCUMENTS = ["the café is open\n", "it mentions <|endoftext|> in passing", "last"]


@pytest.fixture(scope="module")
def tokenizer_file(tmp_path_factory):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        DOCUMENTS, trainers.BpeTrainer(special_tokens=["<|endoftext|>"], initial_alphabet=alphabet)
    )
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    tokenizer.save(str(path))
    return path


def run(script, *arguments):
    return subprocess.run([sys.executable, SCRIPTS / script, *arguments], capture_output=True, text=True, check=False)


def prepare(source, tokenizer_file, *options):
    output = source.parent / "out"
    return run(
        "prepare_data.py", source, "--output", output, "--tokenizer", tokenizer_file, "--val-fraction=0", *options
    )


def read_tokens(folder):
    shards = []
    for path in sorted(folder.iterdir()):
        magic, version, count = np.fromfile(path, "<i4", 3)
        shards.append(np.fromfile(path, {(20240520, 1): "<u2", (20240801, 7): "<u4"}[magic, version], offset=1024))
        assert len(shards[-1]) == count
    return np.concatenate(shards)


def read_documents(folder, tokenizer_file):
    tokens = read_tokens(folder)
    assert tokens[-1] == 0
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    return [tokenizer.decode(part[:-1].tolist()) for part in np.split(tokens, np.flatnonzero(tokens == 0)[:-1] + 1)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "windows.jsonl", "wide.jsonl", "a.parquet"])
def test_every_format_gives_the_same_documents(tmp_path, tokenizer_file, name):
    source = tmp_path / name
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n\n" for text in [*DOCUMENTS, None])
    if name == "a.parquet":
        pq.write_table(pa.table({"text": [*DOCUMENTS, None]}), source)
    elif name == "windows.jsonl":
        source.write_bytes(lines.replace("\n", "\r\n").encode("utf-8-sig"))
    else:
        data = lines.encode("utf-16" if name == "wide.jsonl" else "utf-8")
        source.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert prepare(source, tokenizer_file, "--shard-tokens=7").returncode == 0
    assert read_documents(tmp_path / "out/train", tokenizer_file) == DOCUMENTS


PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("indent", [None, 2])
def test_json_arrays_in_every_compression(tmp_path, tokenizer_file, packing, indent):
    records = [{"id": 1.5, "text": text} for text in [*DOCUMENTS, None]]
    source = tmp_path / f"a.json{packing}"
    source.write_bytes(PACKERS[packing](f"\n{json.dumps(records, indent=indent, ensure_ascii=False)}".encode()))
    assert prepare(source, tokenizer_file).returncode == 0
    assert read_documents(tmp_path / "out/train", tokenizer_file) == DOCUMENTS


def test_compression_is_told_by_the_content(tmp_path, tokenizer_file):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl.gz").write_text('{"text": "last"}')
    (tmp_path / "in/b.jsonl").write_bytes(lzma.compress(b'{"text": "the"}'))
    assert prepare(tmp_path / "in", tokenizer_file).returncode == 0
    assert read_documents(tmp_path / "out/train", tokenizer_file) == ["last", "the"]


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t"), ("german.csv", ";")])
def test_a_table_gives_its_column(tmp_path, tokenizer_file, name, delimiter):
    documents = [*DOCUMENTS, 'a "quote", a;\ttab\r\nand a line', "the " * 50_000]
    with (tmp_path / name).open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=delimiter).writerows([("text", "id"), (), *((text, 7) for text in documents)])
    assert prepare(tmp_path / name, tokenizer_file, *["--delimiter=;"] * (delimiter == ";")).returncode == 0
    assert read_documents(tmp_path / "out/train", tokenizer_file) == documents


@pytest.mark.parametrize(("table", "text"), [('id, text\n1, "a, b"\n  \n', "a, b"), ("id,text\n1, a\n", " a")])
def test_spaces_after_commas_are_text_unless_the_header_has_them(tmp_path, tokenizer_file, table, text):
    (tmp_path / "a.csv").write_text(table)
    assert prepare(tmp_path / "a.csv", tokenizer_file).returncode == 0
    assert read_documents(tmp_path / "out/train", tokenizer_file) == [text]


def test_a_folder_as_datasets_saves_it(tmp_path, tokenizer_file):
    (tmp_path / "in/train").mkdir(parents=True)
    for name in ("dataset_dict.json", "train/state.json", "train/dataset_info.json"):
        (tmp_path / "in" / name).write_text("{}")
    table = pa.table({"text": DOCUMENTS})
    with pa.ipc.new_stream(tmp_path / "in/train/data-00000-of-00001.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    assert prepare(tmp_path / "in", tokenizer_file).returncode == 0
    assert read_documents(tmp_path / "out/train", tokenizer_file) == DOCUMENTS


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_ready_ids_are_kept_and_closed_once(tmp_path, tokenizer_file, name):
    rows = [[5, 6], [], [7, 0]]
    if name == "a.parquet":
        pq.write_table(pa.table({"input_ids": rows}), tmp_path / name)
    else:
        (tmp_path / name).write_text("\n".join(json.dumps({"input_ids": row}) for row in rows))
    assert prepare(tmp_path / name, tokenizer_file, "--text-key=input_ids").returncode == 0
    assert read_tokens(tmp_path / "out/train").tolist() == [5, 6, 0, 7, 0]


def test_stray_bytes_are_counted_and_long_text_is_tokenized_as_a_whole(tmp_path, tokenizer_file):
    data = b"the \xe9 is  \x92open\n" + b"the cafe is open " * 20_000
    (tmp_path / "a.dz").write_bytes(gzip.compress(data))
    assert "2 bytes are not UTF-8" in prepare(tmp_path / "a.dz", tokenizer_file).stderr
    expected = Tokenizer.from_file(str(tokenizer_file)).encode(data.decode(errors="replace")).ids
    assert read_tokens(tmp_path / "out/train").tolist() == [*expected, 0]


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


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([{"prompt": "a"}], [], "none of"),
        ([{"text": "word"}], [], "empty prompt"),
        ([{"text": "a b"}, {"question": "c"}], [], "line 2 is not an item of lambada"),
        ([{"question": "a", "choices": ["b", "c"], "answer": 2}], [], "not one of the choices"),
        ([{"activity_label": "a", "ctx_a": "b", "ctx_b": "c", "endings": ["d", "e"], "label": ""}], [], "its answer"),
        ([{"text": "a b"}, {"text": "c d"}], ["--shots=2"], "only 1 examples"),
    ],
)
def test_a_bad_task_is_named(tmp_path, tokenizer_file, items, options, message):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, items)))
    common = ["--tokenizer", tokenizer_file, "--output", tmp_path / "task.jsonl"]
    result = run("prepare_task.py", tmp_path / "a.jsonl", *common, *options)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "task.jsonl").exists()


def test_a_large_vocabulary_gets_wide_tokens(tmp_path):
    vocabulary = {"</s>": 0} | {f"w{i}": i for i in range(1, 70_000)}
    Tokenizer(models.WordLevel(vocabulary, unk_token="w1")).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text("w69999")
    assert prepare(tmp_path / "a.txt", tmp_path).returncode == 0
    assert read_tokens(tmp_path / "out/train").tolist() == [69_999, 0]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2 has no text"),
        ("a.jsonl", b'{"text": "a', "line 1 is not JSON"),
        ("a.gz", gzip.compress(b"words " * 100)[:-9], "a.gz"),
        ("a.parquet", b"junk", "a.parquet"),
        ("a.txt", b"", "no text"),
        ("a.tar.gz", gzip.compress(b"a.txt" + bytes(500)), "not text"),
        ("a.bz2", b"BZh11AY&SY", "a.bz2"),
        ("a.zst", PACKERS[".zst"](bytes(range(1, 256)) * 9)[:-9], "a.zst"),
        ("a.json", b'[{"text": "a"}, {"text": "b"', "a.json"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "a.json"),
        ("a.jsonl", b'{"text": [1, 99999]}', "id outside"),
        ("a.jsonl", b'{"text": [1, true]}', "no text or ids"),
        ("a.csv", b"id;text\n1;a\n", "--delimiter"),
        ("a.csv", b"id,text\n1,a,b\n", "line 2 has 3 fields"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "not CSV"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, tokenizer_file, name, data, message):
    (tmp_path / name).write_bytes(data)
    result = prepare(tmp_path / name, tokenizer_file)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A <eos>"])
def test_a_long_text_gets_the_ids_of_the_tokenizer_and_its_declared_end(tmp_path, template):
    """Like Llama 2's, this tokenizer opens a text with BOS and a space. Like Gemma's, it has an ordinary </s>."""
    vocabulary = {name: i for i, name in enumerate(["<s>", "<eos>", "</s>", "▁", "a", "b", "\r", "\n"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("<eos>", 1)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "<eos>"}}')
    text = "a b\r\n" * 40_000
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert prepare(tmp_path / "a.txt", tmp_path).returncode == 0
    assert read_tokens(tmp_path / "out/train").tolist() == [0, *tokenizer.encode(text, add_special_tokens=False).ids, 1]


@pytest.mark.parametrize("choice", ["text", "parse"])
def test_a_special_token_in_the_input_is_spelled_out_with_a_word_or_parsed(tmp_path, tokenizer_file, choice):
    (tmp_path / "a.txt").write_text("last<|endoftext|>last")
    result = prepare(tmp_path / "a.txt", tokenizer_file, "--special-tokens", choice)
    assert ("--special-tokens parse" in result.stderr) == (choice == "text")
    expected = ["last", "last"] if choice == "parse" else ["last<|endoftext|>last"]
    assert read_documents(tmp_path / "out/train", tokenizer_file) == expected


def test_records_are_never_tokenized_with_their_syntax(tmp_path, tokenizer_file):
    (tmp_path / "shard.jsonl.00").write_text('{"text": "last"}\n')
    result = prepare(tmp_path / "shard.jsonl.00", tokenizer_file)
    assert (result.returncode, "--format" in result.stderr) == (2, True), result.stderr
    assert prepare(tmp_path / "shard.jsonl.00", tokenizer_file, "--format=jsonl").returncode == 0
    assert read_documents(tmp_path / "out/train", tokenizer_file) == ["last"]


def test_a_data_sets_card_is_left_out(tmp_path, tokenizer_file):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/README.md").write_text("the card")
    (tmp_path / "in/part.jsonl").write_text('{"text": "last"}\n')
    assert "README.md" in prepare(tmp_path / "in", tokenizer_file).stderr
    assert read_documents(tmp_path / "out/train", tokenizer_file) == ["last"]


def test_hidden_folders_are_left_out(tmp_path, tokenizer_file):
    (tmp_path / "in/.git").mkdir(parents=True)
    (tmp_path / "in/.git/config").write_text("hidden")
    (tmp_path / "in/notes.json.txt").write_text("last")
    assert prepare(tmp_path / "in", tokenizer_file).returncode == 0
    assert read_documents(tmp_path / "out/train", tokenizer_file) == ["last"]


def test_earlier_output_is_never_overwritten(tmp_path, tokenizer_file):
    (tmp_path / "a.txt").write_text("last")
    assert [prepare(tmp_path / "a.txt", tokenizer_file).returncode for _ in range(2)] == [0, 2]


def test_plot_prints_the_final_mean(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("".join(f'{{"step": {n}, "loss": {n}}}\n' for n in range(1, 5)) + '{"st')
    assert run("plot.py", tmp_path, "--window=2", "--output", tmp_path / "a.png").stdout.endswith("3.5000\n")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "it has step, loss" in run("plot.py", tmp_path, "--metric=mfu").stderr
