"""What the processes of a launched run do together. A single process is the simplest case of each."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from tqdm import tqdm

T = TypeVar("T")


def on_main(work: Callable[[], T]) -> T:
    """Run `work` in the main process alone. All wait, and get its result or its failure."""
    state = PartialState()
    if state.num_processes == 1:
        return work()
    if not state.is_main_process:
        failure, result = broadcast_object_list([None, None])
        if failure:
            raise RuntimeError(failure)
        return result
    try:
        value: Any = work()
    except Exception as error:
        broadcast_object_list([str(error) or type(error).__name__, None])
        raise
    broadcast_object_list([None, value])
    return value


def say(text: str) -> None:
    """Print once, above the progress bar. A reader that has gone does not end the run."""
    if PartialState().is_main_process:
        with suppress(BrokenPipeError), tqdm.external_write_mode():
            print(text, flush=True)
