"""Loads the format 1 fixtures, and continues them as tests/fixtures/format-1/README.md describes."""

import gzip
import json
import tarfile
import zlib
from base64 import b64decode
from pathlib import Path
from unittest.mock import patch

import msgspec

from afterword.judge.provider import Reply
from tests.simulation.service import SimulatedService
from tests.state.directories import ClusterDirectories
from tests.support.rows import get_final_aggregates, index_by_row_id

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format-1"
_INPUT_TOKENS, _OUTPUT_TOKENS = 500, 100
_EPOCH_S = 4


class PromptHashJudge:
    """A `Provider` and `BatchClient` that gives the verdicts of `AnthropicServer`, without a socket."""

    model = "claude-haiku-5-5"
    batch_size = 1
    price_factor = 0.5

    def __init__(self):
        self.batches = {}
        """By batch id, the prompts by `custom_id`."""

    async def judge(self, requests):
        return [_build_reply(request.prompt, request.price, price_factor=1) for request in requests]

    async def create_batch(self, requests):
        batch_id = f"msgbatch_{len(self.batches)}"
        self.batches[batch_id] = {custom_id: request.prompt for custom_id, request in requests.items()}
        return batch_id

    async def fetch_results(self, batch_id, custom_ids, price, *, missing_ok):
        prompts = self.batches[batch_id]
        return {
            custom_id: _build_reply(prompts[custom_id], price, self.price_factor) for custom_id in prompts
        }


class Format1Fixture:
    """The state fixture `name`, with its inputs and its oracle."""

    def __init__(self, name):
        self.path = FIXTURES_DIRECTORY / name
        self.manifest = json.loads((self.path / "manifest.json").read_text())
        self.settings = json.loads((self.path / "settings.json").read_text())
        self.settings["config"] = self.path / "config.toml"
        self.judge = PromptHashJudge()
        if self.settings["judge_batches"]:
            for batch in read_json_lines(self.path / "anthropic-batches.jsonl.gz"):
                self.judge.batches[batch["id"]] = {
                    request["custom_id"]: request["params"]["messages"][0]["content"]
                    for request in batch["requests"]
                }

    def extract_directories(self, root):
        """Extract the state directories under `root`, and return their `ClusterDirectories`."""
        directories = ClusterDirectories(root, self.manifest["process_count"], **self.settings)
        for index, path in enumerate(directories.paths):
            extract_archive(self.path / f"state-{index}.tar.gz", path)
        return directories

    def restore_savepoint(self, root, process_count, savepoint=None):
        """Restore `savepoint`, by default the fixture's, under `root`. Return the `ClusterDirectories`."""
        savepoint = savepoint or extract_archive(self.path / "savepoint.tar.gz", root / "savepoint")
        directories = ClusterDirectories(root, process_count, **self.settings)
        directories.run_on_all("restore", savepoint)
        return directories

    def list_messages(self):
        """Return the input, data and attributes of the unacked messages and of the follow-ups."""
        unacked = [line for line in read_json_lines(self.path / "inputs.jsonl.gz") if not line["acked"]]
        return [
            (message["input"], b64decode(message["data"]), message["attributes"])
            for message in unacked + read_json_lines(self.path / "follow-ups.jsonl")
        ]

    def list_expected_rows(self, stream, phases):
        """Return the rows of `stream` that the released service published in `phases` after its resume."""
        entries = read_json_lines(self.path / "expected-rows.jsonl.gz")
        return [entry["row"] for entry in entries if entry["stream"] == stream and entry["phase"] in phases]

    def assert_oracle_holds(self, directories, phases=("resumed", "drained")):
        """Continue from `directories`, and compare the rows and r2's status at the end of each of `phases`.

        Returns the `RunSummary` of the continuation.
        """
        statuses = json.loads((self.path / "expected-standings.json").read_text())
        published = read_json_lines(self.path / "published-rows.jsonl.gz")
        service = SimulatedService(
            directories.paths[0].parent,
            start_ms=self.manifest["stop_time_ms"] + 1000,
            epoch_s=_EPOCH_S,
            provider=self.judge,
        )
        service.settings |= self.settings
        for input_name, data, attributes in self.list_messages():
            service.get_subscription(input_name).publish(data, attributes)
        with (
            patch("afterword.judge.factory.create_batch_client", return_value=self.judge),
            service,
            directories.attach(service),
        ):
            service.start()
            for phase_count, phase in enumerate(phases, 1):
                self._advance_to_checkpoint(service, phase)
                for stream, actual in service.rows.items():
                    earlier = [entry["row"] for entry in published if entry["stream"] == stream]
                    expected = self.list_expected_rows(stream, phases[:phase_count])
                    assert _normalize_rows(stream, earlier + actual) == _normalize_rows(
                        stream, earlier + expected
                    ), f"{stream} differs when {phase}"
                assert msgspec.to_builtins(service.status.release_statuses["r2"]) == statuses[phase]
        return service.get_counters()

    def _advance_to_checkpoint(self, service, phase):
        """Run `service` to the end of `phase`, with short epochs at the end so that it becomes idle."""
        idle_s = 200
        remaining_s = (self.manifest["checkpoints_ms"][phase] - service.clock.now_ms()) / 1000
        if phase == "drained":
            service.clock.advance(remaining_s - idle_s)
            remaining_s = idle_s
        service.advance(remaining_s)


def read_json_lines(path):
    """Return the values in the JSON Lines file `path`, which may be compressed."""
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [json.loads(line) for line in data.splitlines()]


def extract_archive(path, directory):
    """Extract the archive `path` into `directory`, and return `directory`."""
    with tarfile.open(path) as archive:
        archive.extractall(directory, filter="data")
    return directory


def _build_reply(prompt, price, price_factor):
    return Reply(
        json.dumps({"rationale": "Because.", "score": 1 + zlib.crc32(prompt.encode()) % 5}),
        cost_usd=price.compute_cost_usd(_INPUT_TOKENS, _OUTPUT_TOKENS) * price_factor,
        input_tokens=_INPUT_TOKENS,
        output_tokens=_OUTPUT_TOKENS,
    )


def _normalize_rows(stream, rows):
    """Return `rows` by identity, without earlier revisions and the alert that is timed by the clock."""
    if stream == "aggregates":
        return get_final_aggregates(rows)
    return index_by_row_id(row for row in rows if row.get("alert") != "judge_paused")
