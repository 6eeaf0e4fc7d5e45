"""Programs that end while their engine is busy. Each runs in a fork of this one, which spares importing torch anew.

Prints {name: [exit status, output]} as JSON. A program prints "interrupt me" to be sent Ctrl-C.
"""

import gc
import json
import os
import signal
import sys
import threading
import time

import torch

from mamba2_npu import Engine
from mamba2_npu.engine import worker

from .support import WAIT, Gate, tiny_model

ENDLESS = 10**9


def endless(engine):
    request = engine.submit([1], max_new_tokens=ENDLESS, on_done=lambda ended: print(ended.finish_reason))
    next(iter(request))
    return request


def ask_for_interrupt():
    print("interrupt me", flush=True)


def exit_without_close(model):
    endless(Engine(model))


def exit_with_a_stuck_callback(model):
    worker.GRACE_SECONDS = 0.1
    gate = Gate()
    Engine(model).submit([1], on_token=gate, on_done=lambda ended: print(ended.finish_reason))
    gate.wait()


def exit_while_a_thread_waits_on_a_paused_engine(model):
    engine = Engine(model)
    engine.pause()

    def client():
        first = engine.submit([1], max_new_tokens=2).result()
        print(len(first + engine.submit(first, max_new_tokens=3).result()), "tokens")

    threading.Thread(target=client).start()


def exit_of_a_forked_child(model):
    with Engine(model) as engine:
        if os.fork() == 0:
            signal.alarm(WAIT // 3)
            try:
                engine.submit([1])
            except RuntimeError as error:
                print("refused" if "forked" in str(error) else error)
        else:
            os.wait()


def exit_of_a_forked_child_with_an_engine_of_its_own(model):
    torch.set_num_threads(2)
    torch.ones(10**6).sum()  # starts OpenMP's threads
    torch.set_num_threads(1)
    if os.fork() == 0:
        signal.alarm(WAIT // 3)
        with Engine(model) as engine:
            print(len(engine.submit([1], max_new_tokens=2).result()), "tokens", flush=True)
        os._exit(0)
    os.wait()


def interrupt_in_result(model):
    with Engine(model) as engine:
        request = endless(engine)
        ask_for_interrupt()
        request.result()


def interrupt_in_a_draining_close(model):
    with Engine(model) as engine:
        endless(engine)
        ask_for_interrupt()


def interrupt_in_a_blocked_submit_while_a_thread_waits(model):
    engine = Engine(model, max_batch=1, max_queue=1)
    request = endless(engine)
    threading.Thread(target=lambda: sum(1 for _ in request), name="client").start()
    threading.excepthook = lambda _: None
    engine.submit([1])
    ask_for_interrupt()
    engine.submit([1])


PROGRAMS = {name: program for name, program in globals().items() if name.startswith(("exit_", "interrupt_"))}


def main():
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    model, outcomes = tiny_model(), {}
    sys.excepthook = lambda kind, *_: print(kind.__name__)
    gc.freeze()  # shortens each exit
    for name, program in PROGRAMS.items():
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.dup2(writer, sys.stdout.fileno())
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
            signal.alarm(WAIT // 3)  # ends a program that hangs
            return program(model)
        os.close(writer)
        output = []
        with open(reader) as lines:
            for line in map(str.strip, lines):
                if line == "interrupt me":
                    time.sleep(0.1)
                    os.kill(child, signal.SIGINT)
                else:
                    output.append(line)
        outcomes[name] = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), output]
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
