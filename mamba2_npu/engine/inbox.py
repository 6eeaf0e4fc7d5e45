"""All that callers' threads share with the worker, under one lock."""

import queue
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace

from .job import Job, Owner
from .request import Request
from .status import Status


class Inbox:
    """The bounded queue, the requests in progress, the counts, and the worker's orders.

    No model and no caller's callback runs under the lock, so nobody waits for it for long.
    """

    def __init__(self, max_queue: int) -> None:
        self.lock = threading.RLock()
        self.counts = Status()
        self.active: set[Request] = set()
        self.worker: threading.Thread | None = None
        self._max_queue = max_queue
        self._queued: dict[Request, Job] = {}
        self._queues: dict[Owner, OrderedDict[Job, None]] = {}
        self._room = threading.Condition(self.lock)
        self._orders = threading.Condition(self.lock)
        self._between_steps = threading.Condition(self.lock)
        self._paused = False
        self._closing = False
        self._stepping = False
        self.idle_periods = 0  # pauses included: the times when the model may have been changed
        self.on_idle: Callable[[], None] | None = None  # called under the lock, perhaps more than once

    def on_worker(self) -> bool:
        return threading.current_thread() is self.worker

    def put(self, job: Job, timeout: float | None) -> None:
        if self.on_worker():  # only the worker makes room, so a callback must not wait for it
            timeout = 0
        with self.lock:
            if not self._room.wait_for(lambda: self._closing or len(self._queued) < self._max_queue, timeout):
                raise queue.Full(f"the engine's queue is full (max_queue={self._max_queue})")
            if self._closing:
                raise RuntimeError("the engine is closed")
            self.idle_periods += not (self._queued or self.active)
            self._queued[job.request] = job
            self._queues.setdefault(job.owner, OrderedDict())[job] = None
            self.counts.submitted += 1
            self._orders.notify()

    def first_jobs(self) -> list[Job]:
        """Each owner's oldest job in the queue."""
        with self.lock:
            return [next(iter(jobs)) for jobs in self._queues.values()]

    def take(self, job: Job) -> None:
        """The job becomes active, unless it has just ended."""
        with self.lock:
            if self._dequeue(job.request):
                self.active.add(job.request)

    def _dequeue(self, request: Request) -> bool:
        if (job := self._queued.pop(request, None)) is None:
            return False
        del self._queues[job.owner][job]
        if not self._queues[job.owner]:
            del self._queues[job.owner]
        self._room.notify_all()
        return True

    def retire(self, request: Request) -> None:
        """Count a request that is ending. The caller holds the lock."""
        self.active.discard(request)
        self._dequeue(request)
        if request.finish_reason == "cancelled":
            self.counts.cancelled += 1
        elif request.finish_reason == "error":
            self.counts.failed += 1
        else:
            self.counts.completed += 1
        # The worker reports now, because a caller that sees the last result may use the model at once.
        if not self._stepping or (self.on_worker() and not self.active):
            self._report_idle()

    def has_work(self) -> bool:
        return not self._paused and bool(self._queued or self.active)

    def _report_idle(self) -> None:
        if self.on_idle is not None and not self.has_work():
            self.on_idle()

    def unfinished(self, include_active: bool = True) -> list[Request]:
        with self.lock:
            return [*self._queued, *(self.active if include_active else ())]

    def begin_step(self, before_waiting: Callable[[], None]) -> bool:
        """The worker waits here for work. False once there will be no more."""
        with self.lock:
            while not self.has_work():
                before_waiting()
                if self._closing:
                    return False
                self._orders.wait()
            self._stepping = True
            return True

    def end_step(self, seconds: float) -> None:
        with self.lock:
            self._stepping = False
            self.counts.busy_seconds += seconds
            self._report_idle()
            self._between_steps.notify_all()

    def pause(self) -> None:
        with self.lock:
            self._paused = not self._closing
            if not self._stepping:
                self._report_idle()
            if not self.on_worker():
                self._between_steps.wait_for(lambda: not (self._paused and self._stepping))

    def resume(self) -> None:
        with self.lock:
            self.idle_periods += self._paused
            self._paused = False
            self._orders.notify()
            self._between_steps.notify_all()

    def close(self) -> None:
        """Accept nothing more. The worker leaves once the rest has ended."""
        with self.lock:
            self._closing = True
            self._room.notify_all()
            self.resume()

    def status(self) -> Status:
        with self.lock:
            counts = self.counts
            return replace(
                counts,
                state="closing" if self._closing else "paused" if self._paused else "running",
                queued=len(self._queued),
                active=len(self.active),
                tokens_per_second=counts.generated_tokens / counts.busy_seconds if counts.busy_seconds else 0.0,
            )
