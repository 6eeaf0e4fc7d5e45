import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_exit_and_ctrl_c_end_every_request_and_never_hang():
    command = [sys.executable, "-m", "tests.engine.exiting"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    outcomes = json.loads(run.stdout)
    # Python dies of the signal, unless an exit handler of some library runs `exec`; then it exits with 1.
    interrupted = outcomes["interrupt_in_result"][0]
    assert interrupted in (-signal.SIGINT, 1)
    assert outcomes == {
        "exit_without_close": [0, ["cancelled"]],
        "exit_with_a_stuck_callback": [0, ["cancelled"]],
        "exit_while_a_thread_waits_on_a_paused_engine": [0, ["5 tokens"]],
        "exit_of_a_forked_child": [0, ["refused"]],
        "exit_of_a_forked_child_with_an_engine_of_its_own": [0, ["2 tokens"]],
        "interrupt_in_result": [interrupted, ["cancelled", "KeyboardInterrupt"]],
        "interrupt_in_a_draining_close": [interrupted, ["cancelled", "KeyboardInterrupt"]],
        "interrupt_in_a_blocked_submit_while_a_thread_waits": [interrupted, ["KeyboardInterrupt", "cancelled"]],
    }, run.stderr
