"""Runs on several gloo processes, on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from .runs import assert_same_weights, losses


def launch(module, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    done = subprocess.run(
        [sys.executable, "-m", module, *(port if argument == "PORT" else str(argument) for argument in arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-8000:]
    return done.stdout


def run_on_two_processes(plan, root):
    """plan: each run's options for `worker.observed_run`, by name."""
    (root / "plan.json").write_text(json.dumps(plan, default=str))
    rendezvous = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", "PORT"]
    launch("torch.distributed.run", *rendezvous, "-m", "tests.finetune.worker", root / "plan.json")


def seen(runs, name, what):
    return [json.loads((runs / f"seen-by-{rank}.json").read_text())[name][what] for rank in (0, 1)]


def assert_same_run(folder, expected, tolerance=2e-4):
    for key in ("loss", "grad_norm", "eval_loss"):
        assert losses(folder, key) == pytest.approx(losses(expected, key), rel=1e-4)
    assert_same_weights(folder, expected, tolerance)
