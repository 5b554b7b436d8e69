"""A folder of the library uses only those above it in the table of docs/architecture.md."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = ("kernels", "framework", "models", "optimizers")


def folder_of(path):
    parts = Path(path).parts
    return "/".join(parts[:2]) if parts[0] == "framework" else parts[0]


def sources():
    return [source for folder in LIBRARY for source in (ROOT / folder).rglob("*.*") if source.name != "rhea.h"]


def test_folders_keep_the_documented_order():
    section = (ROOT / "docs/architecture.md").read_text().split("## Folders")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    order = [name.strip("/") for cell in cells for name in re.findall(r"`(.*?)`", cell)]
    upwards = []
    for source in sources():
        allowed = order[: order.index(folder_of(source.relative_to(ROOT))) + 1]
        for header in re.findall(r'^#include "rhea/(\w+/[^"]+)"', source.read_text(), re.MULTILINE):
            is_public = header == "framework/rhea.h" and "framework" not in source.parts
            if folder_of(header) not in allowed and not is_public:
                upwards.append(f"{source.relative_to(ROOT)} includes {header}")
    assert upwards == []


def test_no_layer_names_fp8():
    layers = [source for source in sources() if re.match(r"models/|framework/nn/", str(source.relative_to(ROOT)))]
    naming = {source.name for source in layers if re.search("(?im)^(?!#include).*(float8|fp8)", source.read_text())}
    assert {name for name in naming if not name.startswith("float8")} == set()
