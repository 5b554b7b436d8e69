"""Between Python's values and rhea's configs."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from rhea.native import InputError, native


class _Loader(yaml.SafeLoader):
    """Checkpoints of releases before 0.3 have numbers such as 1e-05, which are text to PyYAML."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?\d+e[-+]\d+$"), list("-0123456789"))


def from_resolved(text: str) -> dict[str, Any]:
    return dict(yaml.load(text, _Loader))


def _as_yaml(value: object, key: str) -> str:
    """JSON is YAML too."""

    def plain(other: Any) -> object:
        if hasattr(other, "tolist"):  # NumPy's and torch's numbers and arrays.
            return other.tolist()
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if isinstance(other, Mapping):
            return dict(other)
        if isinstance(other, Sequence) and not isinstance(other, bytes):
            return list(other)
        raise InputError(f"{key} has a {type(other).__name__}, which no option takes")

    return json.dumps(value, ensure_ascii=False, default=plain)


def _override(config: Any, overrides: Mapping[str, object], section: str = "") -> None:
    for name, value in overrides.items():
        key = f"{section}{name}"
        if isinstance(value, Mapping):
            _override(config, value, key + ".")
        else:
            config.set(key, _as_yaml(value, key))


def to_native(
    config: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, object], model: str | None
) -> Any:
    if isinstance(config, Mapping):
        parsed = native.Config.from_yaml(_as_yaml(dict(config), "the config"))
    else:
        parsed = native.Config.from_file(os.fspath(config))
    if model:
        parsed.drop("model")
        _override(parsed, {"model.name": model})
    _override(parsed, overrides)
    return parsed
