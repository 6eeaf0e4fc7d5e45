"""Runs Python on the stand-in, which must be on the library path before the process starts."""

import os
import sys

from .toolkit import environment

os.environ.update(environment())
os.execv(sys.executable, [sys.executable, "-m", "tests.ascend.standin.session", *sys.argv[1:]])
