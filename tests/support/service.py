"""A harness that runs `afterword run` in subprocesses, publishes its input and reads its output topics."""

import json
import subprocess
from collections import defaultdict
from contextlib import closing

from afterword.model.rows import STREAMS
from afterword.transports.pubsub.publisher import Publisher
from tests.support.command import COMMAND, build_environment, run_afterword
from tests.support.emulator import find_free_port
from tests.support.inputs import encode_input, get_format_name
from tests.support.waiting import wait_until

_START_LOG_TEXT = '"reading '
_START_TIMEOUT_S = 60
_STOP_TIMEOUT_S = 20
_POLL_INTERVAL_S = 0.3


class Service:
    """A cluster of real processes in the Pub/Sub project `project`, with its files in `directory`.

    For behaviour that needs no process, disk or gRPC, use `tests.simulation.service.SimulatedService`.
    """

    def __init__(self, client, project, directory):
        self.settings = {
            "project": project,
            "traces_subscription": "traces",
            "outcomes_subscription": "outcomes",
            "settle_s": 1,
            "deadline_s": 3600,
            "judge_provider": "offline",
        }
        self.directory = directory
        self.program = COMMAND
        self.members = []
        """The settings that differ between the processes, by process index."""
        self.processes = []
        self.attributes = defaultdict(list)
        """By stream, the message attributes of each row that has been read."""
        self._client = client
        self._log_file = directory / "service.log"
        self._rows = {stream: [] for stream in STREAMS}
        self.set_process_count(1)

    def set_process_count(self, process_count, name="state"):
        """Configure `process_count` processes, with the state directories `<name>-<index>`. Return self."""
        peers = ",".join(f"127.0.0.1:{find_free_port()}" for _ in range(process_count))
        self.members = [
            {"peers": peers, "process_index": index, "state_dir": self.directory / f"{name}-{index}"}
            for index in range(process_count)
        ]
        return self

    def enable_http(self):
        """Give each process its own loopback address and the same HTTP port, as pods have. Return self."""
        port, hosts = find_free_port(), [f"127.0.0.{index + 1}" for index in range(len(self.members))]
        peers = ",".join(f"{host}:{find_free_port()}" for host in hosts)
        for member, host in zip(self.members, hosts, strict=True):
            member |= {"peers": peers, "http_address": f"{host}:{port}"}
        return self

    def get_resource_name(self, collection, short_name):
        """Return the full name of `short_name` in `collection`, which is "topics" or "subscriptions"."""
        return f"projects/{self.settings['project']}/{collection}/{short_name}"

    def create_subscription(self, short_name, ack_deadline_s=2):
        """Create a topic and a subscription, both named `short_name`.

        Pub/Sub itself rejects so short an ack deadline. It shortens the watermark's pause after each start.
        """
        topic = self.get_resource_name("topics", short_name)
        self._client.create_topic(topic, message_retention_duration={"seconds": 3600})
        self._client.create_subscription(
            self.get_resource_name("subscriptions", short_name),
            topic=topic,
            ack_deadline_seconds=ack_deadline_s,
        )

    def set_up(self, inputs=("traces", "outcomes"), ack_deadline_s=2, **settings):
        """Create the subscriptions of `inputs`, re-drives and outputs, and add `settings`. Return self."""
        self.settings |= settings
        for short_name in (*inputs, "afterword-redrive"):
            self.create_subscription(short_name, ack_deadline_s)
        for stream in STREAMS:
            self.create_subscription(f"afterword-{stream}", 60)
        return self

    def run_command(self, *args, member=0):
        """Run `afterword` with `args` and the settings of process `member`. Return the completed process."""
        return run_afterword(*args, **self.members[member] | self.settings)

    def run_successfully(self, *args, member=0):
        """Like `run_command`, but assert that the exit status is 0, and return the standard output."""
        result = self.run_command(*args, member=member)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def publish_files(self, files, *args):
        """Run `afterword publish` with `args` on `files`, which maps a format's name to a path."""
        file_options = [argument for name, path in files.items() for argument in (f"--{name}", path)]
        self.run_successfully("publish", *args, *file_options)

    def publish(self, inputs, attributes=None, traces="traces"):
        """Publish each of `inputs` to the topic named after its format, or if that is traces, to `traces`."""
        with closing(Publisher(self._client)) as publisher:
            for record in inputs:
                format_name = get_format_name(record)
                topic = self.get_resource_name("topics", traces if format_name == "traces" else format_name)
                publisher.publish(topic, [(encode_input(record), attributes or {})])
            publisher.flush()

    def start(self, **settings):
        """Add `settings`, spawn the processes, and wait until each has opened its subscriptions."""
        self.settings |= settings
        expected_count = self.read_log().count(_START_LOG_TEXT) + len(self.members)
        self.spawn()
        self._wait_while_running(
            lambda: self.read_log().count(_START_LOG_TEXT) >= expected_count, _START_TIMEOUT_S
        )

    def spawn(self):
        """Spawn the processes, without waiting for them."""
        self.processes = [self._spawn_process(member) for member in self.members]

    def restart_exited(self):
        """Spawn a replacement for each process that has exited, as Kubernetes would."""
        self.processes = [
            process if process.poll() is None else self._spawn_process(member)
            for process, member in zip(self.processes, self.members, strict=True)
        ]

    def stop(self):
        """Send SIGTERM to the last process, and assert that all exit with status 0."""
        self.processes[-1].terminate()
        exit_statuses = [process.wait(_STOP_TIMEOUT_S) for process in self.processes]
        assert exit_statuses == [0] * len(self.processes), self.read_log()

    def rescale_through_savepoint(self, process_count, name, location):
        """Save the stopped cluster to `location`, and restore it to `process_count` directories `name`."""
        for index in range(len(self.members)):
            self.run_successfully("savepoint", location, member=index)
        self.set_process_count(process_count, name)
        for index in range(process_count):
            self.run_successfully("restore", location, member=index)

    def close(self):
        """Kill the processes, and wait for them to exit."""
        for process in self.processes:
            process.kill()
            process.wait()

    def read_log(self):
        """Return the combined output of every process that has been spawned."""
        return self._log_file.read_text() if self._log_file.exists() else ""

    def read_rows(self):
        """Pull the output subscriptions, and return all rows published so far, by stream."""
        for stream, rows in self._rows.items():
            name = self.get_resource_name("subscriptions", f"afterword-{stream}")
            while deliveries := self._client.pull(
                name, max_messages=1000, return_immediately=True
            ).received_messages:
                rows += [json.loads(delivery.message.data) for delivery in deliveries]
                self.attributes[stream] += [dict(delivery.message.attributes) for delivery in deliveries]
                self._client.acknowledge(name, ack_ids=[delivery.ack_id for delivery in deliveries])
        return self._rows

    def wait_until(self, condition, timeout_s=60):
        """Wait until `condition(rows)` is truthy, and return the rows. Fails if a process exits."""
        self._wait_while_running(lambda: condition(self.read_rows()), timeout_s)
        return self._rows

    def _wait_while_running(self, condition, timeout_s):
        """Wait until `condition()` is truthy, and fail with the log as soon as a process has exited."""

        def check_condition():
            assert all(process.poll() is None for process in self.processes), self.read_log()
            return condition()

        wait_until(check_condition, timeout_s, _POLL_INTERVAL_S)

    def _spawn_process(self, member):
        """Spawn `afterword run` with the per-process settings `member`, and return its `Popen`."""
        environment = build_environment(**self.settings | member)
        with self._log_file.open("a") as log:
            return subprocess.Popen([*self.program, "run"], env=environment, stdout=log, stderr=log)
