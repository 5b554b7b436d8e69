"""Runs the scripts in this process, and reads what they wrote."""

import contextlib
import csv
import importlib
import io
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

SCRIPTS = Path(__file__).parents[2] / "scripts"
DOCUMENTS = ["the café is open\n", "it mentions <|endoftext|> in passing", "last"]


def run(script, *arguments):
    out, errors, status = io.StringIO(), io.StringIO(), 0
    command = [script, *map(str, arguments)]
    with mock.patch.object(sys, "argv", command), contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        try:
            importlib.import_module(Path(script).stem).main()
        except SystemExit as stop:
            status = stop.code
    return subprocess.CompletedProcess(command, status, out.getvalue(), errors.getvalue())


CONTAINERS = [
    "a.jsonl",
    "a.json",
    "a.csv",
    "a.tsv",
    "a.parquet",
    "a.arrow",
    "a.feather",
    "texts.jsonl",
    "typed.parquet",
]


def save_records(path, records):
    """In CSV and texts.jsonl, nested values are JSON text. typed.parquet has Arrow's type for that."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    texts = [{k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in record.items()} for record in records]
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in (texts if path.stem == "texts" else records)))
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, keys, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(texts)
    elif path.stem == "typed":
        columns = {key: pa.array([json.dumps(record.get(key)) for record in records], pa.json_()) for key in keys}
        pq.write_table(pa.table(columns), path)
    else:
        table = pa.table({key: [record.get(key) for record in records] for key in keys})
        new = {".parquet": pq.ParquetWriter, ".arrow": pa.ipc.new_stream, ".feather": pa.ipc.new_file}[path.suffix]
        with new(path, table.schema) as writer:
            writer.write_table(table)
    return path


def prepare(source, tokenizer_file, *options):
    output = source.parent / "out"
    return run(
        "prepare_data.py", source, "--output", output, "--tokenizer", tokenizer_file, "--val-fraction=0", *options
    )


def read_tokens(folder):
    shards = []
    for path in sorted(folder.glob("*.bin")):
        magic, version, count = np.fromfile(path, "<i4", 3)
        shards.append(np.fromfile(path, {(20240520, 1): "<u2", (20240801, 7): "<u4"}[magic, version], offset=1024))
        assert len(shards[-1]) == count
    return np.concatenate(shards)


def read_documents(folder, tokenizer_file):
    tokens = read_tokens(folder)
    assert tokens[-1] == 0
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    return [tokenizer.decode(part[:-1].tolist()) for part in np.split(tokens, np.flatnonzero(tokens == 0)[:-1] + 1)]
