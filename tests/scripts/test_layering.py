"""The folders of the library depend on each other one way."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def layer_of(path):
    parts = Path(path).parts
    return "/".join(parts[:2]) if parts[0] == "framework" else parts[0]


def test_no_folder_is_part_of_a_cycle():
    uses = defaultdict(set)
    for folder in ("kernels", "framework", "models", "optimizers"):
        for source in (ROOT / folder).rglob("*.*"):
            layer = layer_of(source.relative_to(ROOT))
            included = re.findall(r'^#include "rhea/(\w+/[^"]+)"', source.read_text(), re.MULTILINE)
            uses[layer] |= {layer_of(header) for header in included} - {layer}
    order = list(graphlib.TopologicalSorter(uses).static_order())  # Raises CycleError, which names the folders.
    assert order.index("kernels") < order.index("framework/nn") < order.index("framework/train")
