"""The rhea command: the C++ program's commands with Python at hand, and the scripts."""

import importlib
import signal
import sys

from rhea import prefix
from rhea.native import native

SCRIPTS = {"prepare": "prepare_data", "prepare-task": "prepare_task", "plot": "plot"}


def main() -> None:
    arguments = sys.argv[1:]
    if arguments == ["prefix"]:
        print(prefix)
        return
    if arguments and arguments[0] in SCRIPTS:
        folder = prefix / "share" / "rhea" / "scripts"
        sys.path.insert(0, str(folder))
        sys.argv = [f"rhea {arguments[0]}", *arguments[1:]]
        importlib.import_module(SCRIPTS[arguments[0]]).main()
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait until the command is over.
    native.run_program(arguments)


if __name__ == "__main__":
    main()
