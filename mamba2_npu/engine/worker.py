"""The engine's thread, from its start to the interpreter's exit."""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import torch

from ..backends import release_threads
from ..upstream import before_threads_are_joined
from .inbox import Inbox
from .pages import BlockTables
from .params import MaxLength
from .prefix_cache import PrefixCache
from .scheduler import Scheduler

# How long an exit or an interrupted close waits for the step in progress, which a callback could hold for ever.
GRACE_SECONDS = 5.0

Ready = Future[tuple[PrefixCache, BlockTables, MaxLength | None]]

_running: set["Worker"] = set()


class Worker:
    """Owns the scheduler, and with it the slots, the cache and the graphs: they go when the thread ends."""

    def __init__(self, inbox: Inbox, make_scheduler: Callable[[], Scheduler]) -> None:
        self._inbox = inbox
        self._finished = threading.Event()
        ready: Ready = Future()
        # A daemon, or the interpreter would wait for it before the exit handler could stop it.
        self.thread = threading.Thread(
            target=self._run, args=(make_scheduler, ready), name="mamba2-engine", daemon=True
        )
        inbox.worker = self.thread
        _running.add(self)
        try:
            self.thread.start()
            self.cache, self.tables, self.max_length = ready.result()
        except BaseException:
            self.stop(cancel=True, timeout=GRACE_SECONDS)
            raise

    def _run(self, make_scheduler: Callable[[], Scheduler], ready: Ready) -> None:
        try:
            with torch.no_grad():
                self._serve(make_scheduler(), ready)
        except BaseException as error:
            if not ready.done():
                ready.set_exception(error)
                return
            self._inbox.close()  # the scheduler itself is broken; leave nobody waiting for it
            for request in self._inbox.unfinished():
                request._end("error", error)
            raise
        finally:
            _running.discard(self)
            self._finished.set()

    def _serve(self, scheduler: Scheduler, ready: Ready) -> None:
        ready.set_result((scheduler.prefixes.cache, scheduler.tables, scheduler.max_length))
        while True:
            if not self._inbox.has_work():
                release_threads()  # or they would slow down what the caller computes meanwhile
            if not self._inbox.begin_step(scheduler.slots.release_ended):
                break
            started = time.perf_counter()
            try:
                scheduler.step()
            finally:
                self._inbox.end_step(time.perf_counter() - started)
        scheduler.close()

    def stop(self, cancel: bool, timeout: float | None) -> bool:
        """Returns whether the thread has ended."""
        self._inbox.close()
        if cancel:
            for request in self._inbox.unfinished():
                request.cancel()
        # Not `join` alone: interrupted by Ctrl-C, it can mark a thread as ended that is still running.
        if self.thread.is_alive() and not self._inbox.on_worker() and self._finished.wait(timeout):
            self.thread.join()
        return not self.thread.is_alive()


def _stop_all() -> None:
    """A daemon thread that is still inside torch when the interpreter ends would abort the process."""
    for worker in _running.copy():
        if worker.thread.is_alive():  # in a forked child it is not
            worker.stop(cancel=True, timeout=GRACE_SECONDS)


def _release_waiting_threads() -> None:
    """The interpreter is about to join the program's other threads, which may be waiting for requests."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        _stop_all()
    for worker in _running.copy():
        if worker.thread.is_alive():
            worker._inbox.resume()


atexit.register(_stop_all)
if threading.main_thread().is_alive():
    before_threads_are_joined(_release_waiting_threads)
