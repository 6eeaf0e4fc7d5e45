"""Builds the back end if it is stale, then runs SCRIPT [ARGS] or -m MODULE [ARGS]."""

import os
import runpy
import sys
from functools import partial

import torch  # noqa: F401

from mamba2_npu.backends.ascend import build, checks


def prepare():
    """Marks every check as passed without running it: a broken kernel must fail a test, not fall back."""
    current = build.current()
    current.compile(jobs=2, progress=partial(print, file=sys.stderr))
    current.save_verdicts(dict.fromkeys(checks.CHECKS))


def main(arguments):
    if not arguments or arguments == ["-m"]:
        sys.exit("usage: simulate SCRIPT [ARGS] | -m MODULE [ARGS]")
    prepare()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path[0] = os.path.dirname(os.path.abspath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
