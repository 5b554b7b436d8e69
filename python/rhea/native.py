"""The compiled module."""

import importlib
import os
from typing import Any

import torch  # The module needs its libraries, and its type of tensor.

# Loading the module sets NCCL's variables, which NCCL reads only once.
_LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
_nccl_came_first = (
    torch.distributed.is_initialized()
    and "nccl" in torch.distributed.get_backend_config()
    and torch.distributed.get_world_size() > 1
    and _LAUNCH_ORDER not in os.environ
)
native: Any = importlib.import_module("rhea._C")

Error: type[RuntimeError] = native.Error
"""A failure whose message is meant for the user."""

InputError: type[RuntimeError] = native.InputError
"""An Error for a bad config or input."""


def require_nccl_settings() -> None:
    if _nccl_came_first:
        raise InputError(
            f"NCCL was started without {_LAUNCH_ORDER}=1, so rhea's collectives could deadlock. "
            "Import rhea before init_process_group(), or set that variable."
        )
