"""Runs a cluster on this machine, as forked worker processes that this process supervises."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, redirect_stderr
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Final, cast

from afterword.errors import AfterwordError, LostPeerError
from afterword.logs import configure_text_logging
from afterword.model.cluster import SINGLE_PROCESS, Cluster
from afterword.runtime import handshake
from afterword.telemetry.counters import RunSummary
from afterword.telemetry.metrics import Telemetry

_HOST: Final = "127.0.0.1"
_REPORT_INTERVAL_S: Final = 0.25

type _WorkerFunction = Callable[[Cluster, Telemetry], None]
"""Runs one process's part of the job, and blocks until it is complete."""
type _ProgressDisplay = Callable[[Callable[[], RunSummary]], AbstractContextManager[None]]
"""Takes a function that returns the current summary, and displays its result while the context is open."""


def run_local_cluster(
    process_count: int, run_process: _WorkerFunction, show_progress: _ProgressDisplay
) -> RunSummary:
    """Call `run_process` in each of `process_count` processes, and return the total of their counters.

    It blocks until all have exited. If one fails, it kills the others and raises that process's error. With
    a `process_count` of 1 nothing is forked.
    """
    gc.freeze()  # Imported objects need no garbage collection, either in a fork or at exit.
    if process_count == 1:
        telemetry = Telemetry()
        with show_progress(telemetry.counters.take_snapshot):
            run_process(SINGLE_PROCESS, telemetry)
        return telemetry.counters.take_snapshot()

    context, peers = multiprocessing.get_context("fork"), _find_free_addresses(process_count)
    workers: dict[Connection, BaseProcess] = {}
    with ExitStack() as stack:
        for index in range(process_count):
            receiver, sender = context.Pipe(duplex=False)
            cluster = Cluster(peers, index, shard_count=process_count)
            worker = context.Process(target=_run_worker, args=(run_process, cluster, sender), name=str(index))
            with sender:
                worker.start()
            stack.callback(worker.join)
            stack.callback(worker.kill)
            workers[stack.enter_context(receiver)] = worker
        summaries = {receiver: RunSummary() for receiver in workers}
        # The display starts a thread, so it must be opened after the last fork.
        with show_progress(lambda: RunSummary.merge(summaries.values())):
            _supervise_workers(workers, summaries)
    return RunSummary.merge(summaries.values())


def _find_free_addresses(count: int) -> tuple[str, ...]:
    """Return `count` distinct `host:port` addresses on the loopback interface that are not in use."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((_HOST, 0))) for _ in range(count)]
        return tuple(f"{_HOST}:{listener.getsockname()[1]}" for listener in listeners)


def _supervise_workers(
    workers: dict[Connection, BaseProcess], summaries: dict[Connection, RunSummary]
) -> None:
    """Store each worker's latest report in `summaries` until all `workers` have exited, or raise an error.

    A `LostPeerError` is only a symptom, so the wait continues for the error of the worker that caused it.
    """
    running_workers, has_lost_peer = dict(workers), False
    while running_workers:
        for receiver in cast(list[Connection], wait(running_workers)):
            try:
                report = receiver.recv()
            except (EOFError, OSError):
                _join_worker(running_workers.pop(receiver))
                continue
            if isinstance(report, RunSummary):
                summaries[receiver] = report
            elif isinstance(report, LostPeerError):
                has_lost_peer = True
            else:
                raise report
    if has_lost_peer:
        raise AfterwordError("the processes lost their connection: try again, or without --processes")


def _join_worker(worker: BaseProcess) -> None:
    """Wait for `worker` to exit. Raises `AfterwordError` if its exit code is not 0."""
    worker.join()
    if exit_code := worker.exitcode:
        cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
        raise AfterwordError(f"process {worker.name} ended before its work was done ({cause})")


def _run_worker(run_process: _WorkerFunction, cluster: Cluster, sender: Connection) -> None:
    """Call `run_process` in a forked worker, and report to the parent through `sender`.

    A summary is sent every `_REPORT_INTERVAL_S`. The last report is the final summary, or the error.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent also receives it, and kills the workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _suppress_native_output()
    telemetry, send_lock = Telemetry(), threading.Lock()

    def report_periodically() -> None:
        while True:
            time.sleep(_REPORT_INTERVAL_S)
            with send_lock:
                sender.send(telemetry.counters.take_snapshot())

    for target in (report_periodically, _exit_when_parent_exits):
        threading.Thread(target=target, daemon=True).start()
    final_report: RunSummary | Exception
    try:
        run_process(cluster, telemetry)
        final_report = telemetry.counters.take_snapshot()
    except (AfterwordError, OSError) as error:
        final_report = error
    except BaseException:  # Some exceptions cannot be pickled, and pickling drops the traceback.
        final_report = RuntimeError(f"in process {cluster.index}:\n{traceback.format_exc()}")
    send_lock.acquire()  # Never released, so that no periodic report follows the final one.
    sender.send(final_report)


def _exit_when_parent_exits() -> None:
    """Block until the parent process has exited, and then exit this process immediately."""
    cast(BaseProcess, multiprocessing.parent_process()).join()
    os._exit(1)


def _suppress_native_output() -> None:
    """Redirect file descriptors 1 and 2 to the null device, keeping `print` and the log on the originals.

    Bytewax's native code writes to them whenever a peer is slow to connect or disconnects.
    """
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    with redirect_stderr(os.fdopen(os.dup(2), "w", errors="backslashreplace")):
        configure_text_logging()
    with Path(os.devnull).open("wb") as null_device:
        for descriptor in (1, 2):
            os.dup2(null_device.fileno(), descriptor)
    logging.getLogger(handshake.__name__).setLevel(logging.ERROR)
