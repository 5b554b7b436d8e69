"""Reading text and records, and their ids."""

import bz2
import csv
import gzip
import json
import lzma
import random

import documents
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import records
from running import CONTAINERS, DOCUMENTS, prepare, read_documents, read_tokens, save_records
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers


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


@pytest.mark.parametrize("name", CONTAINERS)
def test_empty_records_are_counted_in_every_container(tmp_path, tokenizer_file, name):
    source = save_records(tmp_path / name, [{"id": 1, "text": text} for text in ["", *DOCUMENTS, None]])
    assert "2 documents are empty" in prepare(source, tokenizer_file).stderr
    assert read_documents(tmp_path / "out/train", tokenizer_file) == DOCUMENTS


@pytest.mark.parametrize("name", CONTAINERS)
def test_ids_are_ids_in_every_container(tmp_path, tokenizer_file, name):
    prepare(save_records(tmp_path / name, [{"input_ids": [5, 6]}]), tokenizer_file, "--text-key=input_ids")
    assert read_tokens(tmp_path / "out/train").tolist() == [5, 6, 0]


@pytest.mark.parametrize("layout", [b"%s", b"[%s]"])
@pytest.mark.parametrize(
    ("record", "text"),
    [(rb'{"text": "a\ud83d b"}', "a\ufffd b"), (b'{"text": "a", "x": NaN}', "a"), (b'{"text": "\xe9"}', "\ufffd")],
)
def test_an_array_takes_what_lines_take(tmp_path, tokenizer_file, layout, record, text):
    (tmp_path / "a.json").write_bytes(layout % record)
    assert prepare(tmp_path / "a.json", tokenizer_file).returncode == 0
    assert read_documents(tmp_path / "out/train", tokenizer_file) == [text]


@pytest.mark.parametrize("seed", range(20))
def test_json_is_read_as_json_loads_does_wherever_a_chunk_ends(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)

    def value(depth):
        if depth and chance.random() < 0.6:
            items = [value(depth - 1) for _ in range(chance.randrange(4))]
            return items if chance.random() < 0.5 else {f"k{n}": item for n, item in enumerate(items)}
        return chance.choice([None, False, -1.5e-7, 10**20, float("-inf"), '\\"\n😀]}' * chance.randrange(9)])

    expected = [{"v": value(4)} for _ in range(20)]
    indent = chance.choice([None, 2])
    lines = "\r\n".join(json.dumps(record, indent=indent) for record in expected)
    (tmp_path / "a.json").write_text(lines if seed % 2 else json.dumps(expected, indent=indent))
    monkeypatch.setattr(records, "CHUNK_CHARACTERS", 1 + seed)
    with (tmp_path / "a.json").open("rb") as raw:
        assert [record for _, record in records.json_records(raw)] == expected


@pytest.mark.parametrize("layout", ["%s", "[%s]"])
@pytest.mark.parametrize("depth", [100, 101, 30_000])
def test_nesting_past_the_limit_is_refused(tmp_path, tokenizer_file, layout, depth):
    (tmp_path / "a.json").write_text(layout % f'{{"text": "a", "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}')
    result = prepare(tmp_path / "a.json", tokenizer_file)
    assert (result.returncode, "1 is nested more than 100" in result.stderr) == (
        (2, True) if depth > 100 else (0, False)
    )


@pytest.mark.parametrize(
    "texts", [['"It is late.', "We must go.", 'Come home."', "The end."], ['"Go," he said.', '"No."']]
)
def test_in_plain_tsv_quotation_marks_are_text(tmp_path, tokenizer_file, texts):
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))
    assert prepare(tmp_path / "a.tsv", tokenizer_file).returncode == 0
    assert read_documents(tmp_path / "out/train", tokenizer_file) == texts


def test_links_are_followed_once_and_what_is_left_out_is_named(tmp_path, tokenizer_file):
    for folder, text in (("in", "the"), ("far", "last")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.txt").write_text(text)
    for link, target in {"in/books": "far", "far/back": "in", "in/up": ".", "in/lost": "gone"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    (tmp_path / "in/.notes").write_text("hidden")
    said = prepare(tmp_path / "in", tokenizer_file).stderr
    assert all(name in said for name in ("books/back", "in/up", "in/lost", ".notes")), said
    assert read_documents(tmp_path / "out/train", tokenizer_file) == ["the", "last"]


SPLITTERS = {
    "words": lambda: pre_tokenizers.ByteLevel(add_prefix_space=True),
    "tokens of several words": lambda: pre_tokenizers.ByteLevel(use_regex=False),
    "a space at the start": lambda: pre_tokenizers.Metaspace(prepend_scheme="first"),
}


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("splitter", SPLITTERS)
@pytest.mark.parametrize("space", [" ", "。"])
def test_a_long_document_is_cut_without_changing_its_ids(tmp_path, monkeypatch, name, splitter, space):
    text = space.join(random.Random(1).choices(["the", "mill", "is", "open.", "1987\n", "水車", ""], k=6000))
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = SPLITTERS[splitter]()
    tokenizer.train_from_iterator([text[:2000]], trainers.BpeTrainer(vocab_size=70, special_tokens=["</s>"]))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / name).write_text(text if name == "a.txt" else json.dumps({"text": text}))
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 1500)
    reading = documents.Reading(None, "text", tokenizer, 70)
    assert max(len(piece.text) for piece in documents.read_pieces([tmp_path / name], reading)) < 5000
    assert prepare(tmp_path / name, tmp_path).returncode == 0
    assert read_tokens(tmp_path / "out/train").tolist() == [*tokenizer.encode(text).ids, 0]
