"""A single-threaded engine that runs a cluster's jobs by Bytewax's epoch protocol."""

import pickle
from collections import defaultdict
from enum import Enum, auto

_TICK_INTERVAL_S = 0.001


class Phase(Enum):
    """The points of an epoch at which a crash can be injected, in their order."""

    AFTER_POLL = auto()
    """The previous epoch's messages are acked, but its writes and rows are only in its snapshots."""
    DURING_PROCESSING = auto()
    """Some operators have applied the previous epoch's writes, released its rows and processed input."""
    AFTER_PROCESSING = auto()
    """All operators have, and the rows are not flushed."""
    DURING_SNAPSHOTS = auto()
    """Some operators have made their snapshots."""
    AFTER_FLUSH = auto()
    """All snapshots are made and the sinks are flushed, but no snapshot is stored."""
    AFTER_COMMIT = auto()
    """The snapshots are stored, but none of the epoch's acks, writes or rows has been released."""


class SimulatedEngine:
    """Runs `processes` in lockstep epochs, on the simulated time of `loop`.

    As in Bytewax, the snapshots of all processes are stored atomically after every sink has been flushed,
    and no source is polled between its `prepare_commit` and that commit.
    """

    def __init__(self, processes, loop, random):
        self.processes = processes
        self._loop = loop
        self._random = random
        self._uncommitted_snapshots = None
        """Each process's snapshots by operator, while a blocked sink delays their commit."""

    def run_epoch(self, duration_s):
        """Run an epoch of `duration_s`, yielding each `Phase`. To crash, the caller stops iterating.

        If a sink is blocked the epoch stays uncommitted, and the next call only waits and tries to commit.
        """
        end_s = self._loop.time() + duration_s
        for index, process in enumerate(self.processes):
            for subscriber in process.subscribers:
                subscriber.pull(share=1 / (len(self.processes) - index))
        if self._uncommitted_snapshots is None:
            # A source returns more batches within an epoch only while an operator has a backlog, or to stop.
            while any(batches := [self._poll_source(process) for process in self.processes]):
                yield Phase.AFTER_POLL
                yield from self._process_batches(batches)
                self._loop.advance(_TICK_INTERVAL_S)
                if self._loop.time() >= end_s:
                    break
            yield Phase.AFTER_PROCESSING
            yield from self._take_snapshots()
        self._loop.advance(max(0, end_s - self._loop.time()))
        if not any(process.job.sink.is_blocked() for process in self.processes):
            yield from self._commit_epoch()

    def has_ended(self):
        """Return True if every source has ended and the last epoch is committed."""
        return self._uncommitted_snapshots is None and all(process.has_ended for process in self.processes)

    def _poll_source(self, process):
        """Return the new batches of the source of `process`, and record whether it has ended."""
        batches = None if process.has_ended else process.job.source.poll()
        process.has_ended = batches is None
        return batches or []

    def _process_batches(self, batches_by_process):
        """Pass each process's source batches through all operators, in topological order."""
        emissions = defaultdict(list)  # By the operator's name and the index of its process.
        for index, (process, batches) in enumerate(zip(self.processes, batches_by_process, strict=True)):
            for node in process.job.flow.source_nodes:
                for batch in batches:
                    emissions[node.name, index].append(self._send_output(process, node.process(batch)))

        node_count = len(self.processes[0].job.flow.stateful_nodes)
        crash_node_index = self._random.randrange(node_count - 1)
        for node_index in range(node_count):
            for index, envelopes in self._route_emissions(node_index, emissions).items():
                process = self.processes[index]
                node = process.job.flow.stateful_nodes[node_index]
                # Envelopes from several processes can arrive in separate calls.
                split_index = self._random.randrange(len(envelopes)) if len(self.processes) > 1 else 0
                for part in filter(None, (envelopes[:split_index], envelopes[split_index:])):
                    emission = process.get_runner(node).process(part)
                    emissions[node.name, index].append(self._send_output(process, emission))
            if node_index == crash_node_index:
                yield Phase.DURING_PROCESSING

    def _route_emissions(self, node_index, emissions):
        """Return the input of the stateful node `node_index`, by the index of the receiving process.

        The senders are in random order, and an envelope for another process is pickled.
        """
        envelopes_by_receiver = defaultdict(list)
        for sender in self._random.sample(range(len(self.processes)), len(self.processes)):
            for edge in self.processes[sender].job.flow.stateful_nodes[node_index].inputs:
                for emission in emissions[edge.upstream, sender]:
                    for receiver, envelope in edge.route(emission):
                        envelopes_by_receiver[receiver].append(
                            envelope if receiver == sender else pickle.loads(pickle.dumps(envelope))
                        )
        return envelopes_by_receiver

    def _send_output(self, process, emission):
        """Send the output of `emission` to the sink of `process`, and any shutdown to all. Return it."""
        if emission.output:
            process.job.write_output(emission.output)
        if emission.requests_shutdown:
            for receiver in self.processes:
                receiver.job.control.shutdown_event.set()
        return emission

    def _take_snapshots(self):
        """End the epoch in every source and operator, without storing the snapshots."""
        for process in self.processes:
            process.job.source.prepare_commit()
        self._uncommitted_snapshots = [{} for _ in self.processes]
        runners = [
            (index, name, runner)
            for index, process in enumerate(self.processes)
            for name, runner in process.runners.items()
        ]
        crash_runner = self._random.choice(runners)[2]
        for index, name, runner in runners:
            self._uncommitted_snapshots[index][name] = runner.snapshot()
            if runner is crash_runner:
                yield Phase.DURING_SNAPSHOTS

    def _commit_epoch(self):
        """Flush every sink, and then store all snapshots atomically."""
        for process in self.processes:
            process.job.sink.flush()
        yield Phase.AFTER_FLUSH
        for process, snapshots in zip(self.processes, self._uncommitted_snapshots, strict=True):
            process.state.snapshots |= snapshots
        self._uncommitted_snapshots = None
        yield Phase.AFTER_COMMIT
