"""What a step of the engine asks of an NPU, for models with the published ones' layers. Nothing is timed.

tests/ascend/simulate -m benchmarks.ascend_decode [--model Falcon-H1-0.5B] [--weights int8] [--by-name]
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch

from mamba2_npu import Engine
from mamba2_npu.cli.model_report import BATCHES, WEIGHTS, on_device, prompt
from mamba2_npu.cli.small_models import MODELS, small_model
from tests.ascend.standin import ledger
from tests.ascend.standin.launches import Launch, recording

from .ascend_workloads import print_table

SAMPLED = {"temperature": 0.7, "top_p": 0.9, "seed": 0}
_COUNTERS = ("replays", "replayed_launches", "stream_and_event_synchronizations", "device_synchronizations")


class Step(NamedTuple):
    launches: int  # in graphs and outside them, with the copies between host and device
    replays: int
    outside_graphs: list[Launch]
    waits: int  # of the host, for the device


def count_step(engine: Engine, batch: int, beside: Sequence[int] = (), **options: float) -> Step:
    """A step that decodes `batch` tokens, and prefills the prompt `beside` if there is one."""
    marks: list[list[int]] = []
    logs: list[list[Launch]] = []
    warm_ups = 1 if beside else 2  # a prompt's step, and the step that captures the graph

    def mark(token: int) -> None:
        if len(marks) == warm_ups - 1:
            if beside:
                engine.submit(beside, max_new_tokens=1)
            logs.append(stack.enter_context(recording()))
        marks.append(list(map(ledger.count, _COUNTERS)))
        if len(marks) == warm_ups + 1:
            stack.close()

    with ExitStack() as stack:
        engine.pause()
        hooks = [None] * (batch - 1) + [mark]
        requests = [
            engine.submit([1 + row], max_new_tokens=warm_ups + 1, on_token=hook, **options)
            for row, hook in enumerate(hooks)
        ]
        engine.resume()
        for request in requests:
            request.result()
    replays, replayed, *synchronizations = (after - before for before, after in zip(*marks[-2:], strict=True))
    waits = sum(launch.reads_back or launch.blocks_host for launch in logs[0]) + sum(synchronizations)
    return Step(replayed + len(logs[0]), replays, logs[0], waits)


def new_engine(name: str, weights: str, graphs: bool = True) -> Engine:
    model = on_device(small_model(name, width=128 if weights == "int4" else 64), weights, torch.device("npu", 0))
    return Engine(model, frozen=True, max_batch=max(BATCHES), cache_bytes=0, graphs=graphs, speculate=False)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, nargs="+", default=list(MODELS))
    parser.add_argument("--weights", choices=WEIGHTS, nargs="+", default=WEIGHTS)
    parser.add_argument("--by-name", action="store_true", help="list the launches of a step without a graph")
    args = parser.parse_args(argv)
    print("Counted on the simulator; none of this is a time.\n")
    rows = []
    for name in args.model:
        for weights in args.weights:
            with new_engine(name, weights, graphs=not args.by_name) as engine:
                if args.by_name:
                    names = Counter(launch.name for launch in count_step(engine, 1).outside_graphs)
                    print_table([f"{name}, {weights}", "launches"], [list(each) for each in names.most_common()])
                    continue
                steps = [count_step(engine, batch) for batch in BATCHES]
                steps += [count_step(engine, max(BATCHES), **SAMPLED), count_step(engine, 1, prompt(3))]
            host_calls = max(step.replays + len(step.outside_graphs) for step in steps[:-1])
            rows.append([name, weights, *(step.launches for step in steps), host_calls, max(s.waits for s in steps)])
    if rows:
        launches = [*(f"launches, batch {batch}" for batch in BATCHES), "sampled", "beside a prompt"]
        print_table(["layers of", "weights", *launches, "most host calls to decode", "most waits"], rows)


if __name__ == "__main__":
    main()
