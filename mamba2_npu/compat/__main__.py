"""Run a script that was written for mamba_ssm or causal_conv1d, unedited."""

import argparse
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

from . import cuda
from .packages import entry_folder, install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mamba2_npu.compat", description=__doc__, allow_abbrev=False)
    parser.add_argument("--force", action="store_true", help="hide an installed mamba_ssm or causal_conv1d")
    parser.add_argument(
        "--cuda",
        choices=cuda.MODES,
        default="redirect",
        help="on a machine without CUDA: send the script's uses of it to the NPU or else the CPU (the default), "
        "also tell the script that there is a GPU, or leave torch alone",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name, as in python -m")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    args = parser.parse_args()
    if not args.command:
        parser.error("expected a script to run")
    script = args.command[0]
    if not args.is_module:
        if not os.path.exists(script):
            parser.error(f"{script} does not exist")
        if not sys.flags.safe_path:  # as `python SCRIPT` does
            sys.path[0] = os.path.dirname(os.path.realpath(script))

    folders = [entry_folder(package) for package in install(force=args.force)]
    if folders:  # for the Python processes that the script starts
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    os.environ[cuda.MODE_VARIABLE] = args.cuda
    if device := cuda.redirect():
        print(
            f"mamba2_npu.compat: there is no CUDA here, so the {device} takes its place; --cuda off prevents that",
            file=sys.stderr,
        )
    sys.argv = args.command
    if args.is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        # `runpy.run_path` would keep the path relative, and drop `__main__` before the script's exit handlers run.
        path = os.path.abspath(script)
        if not os.path.isfile(path):  # a folder with a __main__.py
            runpy.run_path(path, run_name="__main__")
            return
        module = sys.modules["__main__"] = ModuleType("__main__")
        module.__file__ = path
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))


if __name__ == "__main__":
    main()
