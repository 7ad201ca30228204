"""Measures the resource usage of processes through Linux's /proc, relative to the decode floor.

The decode floor is the baseline of speed: a loop that only parses trace events and reads two fields.
"""

import os
import re
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import mean
from tempfile import TemporaryFile

from afterword.demo.traffic import SyntheticTraffic
from afterword.ingestion.trace_event_pb2 import TraceEvent
from tests.support.command import COMMAND, build_environment

_FLOOR_INTERVAL_S = 0.5

_floor_rate_history = []


@dataclass(kw_only=True)
class Measurement:
    """The resource usage of one case at one size."""

    case_name: str
    cpu_s: float
    wall_s: float
    peak_mb: float
    state_mb: float
    floor_rate: float
    """The decode floor's mean rate during the measurement, since a shared machine's speed varies."""
    floor_multiple: float = 0
    """The CPU time per event, as a multiple of the decode floor's."""
    note: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    """Case-specific values, for the targets and the sizing table."""
    size: int = 0
    unit: str = ""

    def __str__(self):
        usage = f"{self.cpu_s:.2f} CPU-s, {self.wall_s:.2f} s, {self.peak_mb:.0f} MB"
        return f"{self.case_name}, {self.size:,} {self.unit}: {usage}. {self.note}"

    def record_throughput(self, event_count):
        """Set `floor_multiple` and `note` from the `event_count` that was processed."""
        self.floor_multiple = self.cpu_s * self.floor_rate / event_count
        self.note = f"{event_count / self.cpu_s:,.0f} events a CPU-second"


class ProcessMeter:
    """A context manager that samples the CPU time, memory and disk usage of processes and their children."""

    def __init__(self, processes, list_state_directories=tuple):
        """`list_state_directories` returns the directories whose size counts as state."""
        self._root_pids = [process.pid for process in processes]
        self._list_state_directories = list_state_directories
        self._start_s, self._start_cpu_s = time.monotonic(), 0
        self._peak_mb_by_pid, self._peak_state_mb = {}, 0
        self._floor_rates, self._next_floor_s = [], self._start_s + _FLOOR_INTERVAL_S
        self._pause_lock = threading.Lock()
        self._stop_event = threading.Event()
        self._sampler = threading.Thread(target=self._run_sampler, daemon=True)

    def __enter__(self):
        self._sampler.start()
        return self

    def __exit__(self, *_error):
        self._stop_event.set()
        self._sampler.join()

    def reset(self):
        """Restart the CPU and wall-clock times from zero. The peaks of memory and disk are kept."""
        with self._pause_lock:
            self._start_s, self._start_cpu_s, self._floor_rates = time.monotonic(), self._read_cpu_s(), []

    def take_measurement(self, case_name):
        """Return the usage since the start or the last `reset`, as a `Measurement` of `case_name`."""
        with self._pause_lock:
            wall_s, cpu_s = time.monotonic() - self._start_s, self._read_cpu_s() - self._start_cpu_s
        self._update_peaks()
        return Measurement(
            case_name=case_name,
            cpu_s=cpu_s,
            wall_s=wall_s,
            peak_mb=sum(self._peak_mb_by_pid.values()),
            state_mb=self._peak_state_mb,
            floor_rate=mean([*self._floor_rates, measure_floor_rate()]),
        )

    def _read_cpu_s(self):
        """Return the user and system time of the processes, including their reaped children."""
        stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in self._root_pids)
        return sum(int(ticks) for stat in stats for ticks in stat[11:15]) / os.sysconf("SC_CLK_TCK")

    def _run_sampler(self):
        """Sample the peaks and the decode floor until the meter exits. Runs on the sampler thread."""
        # The interval grows, so that the sampler does not compete with the processes for a core.
        while not self._stop_event.wait(min(0.5, 0.01 + (time.monotonic() - self._start_s) / 20)):
            self._update_peaks()
            if time.monotonic() >= self._next_floor_s:
                self._sample_floor_rate()

    def _sample_floor_rate(self):
        """Measure the decode floor with the processes paused, and exclude the pause from the wall time."""
        with self._pause_lock:
            pause_start_s, pids = time.monotonic(), self._list_process_tree()
            _send_signal(pids, signal.SIGSTOP)
            try:
                self._floor_rates.append(measure_floor_rate())
            finally:
                _send_signal(pids, signal.SIGCONT)
            self._start_s += time.monotonic() - pause_start_s
        self._next_floor_s = time.monotonic() + _FLOOR_INTERVAL_S

    def _list_process_tree(self):
        """Return the ids of the processes and of all their descendants."""
        pids = list(self._root_pids)
        for pid in pids:
            with suppress(OSError):  # The process has just exited.
                pids += map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
        return pids

    def _update_peaks(self):
        """Record each process's peak resident memory, and the peak size of the state directories."""
        # `ru_maxrss` would include the benchmark's memory at the fork, and only one process of several.
        for pid in self._list_process_tree():
            with suppress(OSError):
                for peak_kb in re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
                    self._peak_mb_by_pid[pid] = int(peak_kb) / 1024
        with suppress(FileNotFoundError):
            self._peak_state_mb = max(self._peak_state_mb, measure_disk_mb(*self._list_state_directories()))


def measure_command(case_name, *args, program=COMMAND, list_state_directories=tuple, **settings):
    """Run `program` with `args` and `settings` to a successful exit. Return its measurement and output."""
    with TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*program, *map(str, args)], env=build_environment(**settings), stdout=log, stderr=log
        )
        with process, ProcessMeter([process], list_state_directories) as meter:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # Reaping it would discard its times.
            measurement = meter.take_measurement(case_name)
        log.seek(0)
        output = log.read()
    assert process.returncode == 0, output
    return measurement, output


def measure_disk_mb(*directories):
    """Return the total size of the files under `directories`."""
    byte_count = 0
    for directory in directories:
        for parent, _, file_names in os.walk(directory):
            for file_name in file_names:
                with suppress(FileNotFoundError):  # A compaction has just deleted it.
                    byte_count += Path(parent, file_name).stat().st_size
    return byte_count / 2**20


def compute_marginal_cpu_s(smaller, larger):
    """Return the CPU time of one more unit of size between two measurements, which excludes start-up."""
    return (larger.cpu_s - smaller.cpu_s) / (larger.size - smaller.size)


def measure_floor_rate():
    """Return the decode floor in events per CPU-second, measured over about 10 ms."""
    messages = _generate_floor_messages()
    _decode_events(messages)  # Cold caches would lower the floor, and so improve every ratio to it.
    start_s = time.thread_time()
    _decode_events(messages)
    floor_rate = len(messages) / (time.thread_time() - start_s)
    _floor_rate_history.append(floor_rate)
    return floor_rate


def get_floor_rate_history():
    """Return every result of `measure_floor_rate`, whose spread shows how stable the machine was."""
    return _floor_rate_history or [measure_floor_rate()]


def _decode_events(messages):
    """Parse each of `messages`, and read two of its fields."""
    for data in messages:
        event = TraceEvent.FromString(data)
        _ = event.entity_key, event.seq


@cache
def _generate_floor_messages():
    """Return the serialized trace events on which the decode floor is measured."""
    traffic = SyntheticTraffic(1500, start_ms=1_767_225_600_000, duration_ms=3_600_000)
    return [event.SerializeToString() for events, _ in traffic.generate_activations() for event in events]


def _send_signal(pids, signal_number):
    """Send `signal_number` to each of `pids` that still exists."""
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)
