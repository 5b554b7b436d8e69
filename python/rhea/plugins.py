"""What models and rules in Python share: their files, their options, and the watch for waits on the host."""

import importlib.util
import sys
import traceback
import typing
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rhea.native import InputError

OPTION_TYPES = (bool, int, float, str)
HOST_WAIT = "called a synchronizing CUDA operation"
NOT_THE_USERS = (f"{Path(torch.__file__).parent}/", warnings.__file__, __file__)
_shown: set[str] = set()
_plugins: set[Path] = set()


def options_of(owner: object, without: type = object) -> dict[str, object]:
    """The annotated attributes of a class or its instance, apart from those that it has from `without`."""
    kind_of_owner = owner if isinstance(owner, type) else type(owner)
    options = {}
    for name, kind in typing.get_type_hints(kind_of_owner).items():
        if kind in OPTION_TYPES and name not in typing.get_type_hints(without):
            if not hasattr(owner, name):
                raise InputError(f"the option {name} of {kind_of_owner.__name__} needs a default")
            options[name] = kind(getattr(owner, name))  # As in `mu: float = 1`.
    return options


def call_watched(function: Callable[..., object], *inputs: object) -> tuple[object, list[str]]:
    """Also returns the lines at which the host has waited for the device. torch's warnings would not reach C++."""
    waits: list[str] = []
    others: list[Any] = []

    def note(message: Warning | str, *details: Any) -> None:
        if str(message).startswith(HOST_WAIT):
            frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(NOT_THE_USERS)]
            waits.append(f"line {frames[-1].lineno} of {frames[-1].filename}")
        else:
            others.append((message, *details))

    with warnings.catch_warnings():
        warnings.filterwarnings("always", HOST_WAIT)
        warnings.showwarning = note  # type: ignore[assignment]
        result = function(*inputs)
    is_nested = getattr(warnings.showwarning, "__code__", None) is note.__code__
    for warning in others:
        if str(warning[0]) not in _shown:  # Changing the filters has made Python forget what it has shown.
            _shown.update(() if is_nested else [str(warning[0])])
            warnings.showwarning(*warning)
    return result, waits


def load_plugin(path: str) -> None:
    """Runs a file of job.plugins, once in a process."""
    file = Path(path).resolve()
    if not file.is_file():
        raise InputError(f"job.plugins: there is no file {path}")
    if file not in _plugins:
        spec = importlib.util.spec_from_file_location(f"rhea_plugin_{len(_plugins)}", file)
        assert spec and spec.loader  # Every .py file has both.
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(file.parent))  # For the files beside it.
        spec.loader.exec_module(module)
        _plugins.add(file)
