"""Tests of the batch executor: with the real SDK against the local server, and on simulated time."""

import threading
from collections import deque
from contextlib import ExitStack, closing

import pytest
from msgspec.structs import replace

from afterword.errors import AfterwordError
from afterword.judge.batch_executor import BatchJudgeExecutor, BatchLimits
from afterword.judge.budget import Budget
from afterword.judge.journal import BatchJournal
from afterword.judge.provider import Reply, Request, TransientError
from afterword.judge.providers.anthropic_batches import AnthropicBatchClient
from afterword.judge.providers.messages_api import build_message_params
from afterword.model.cluster import Cluster
from afterword.runtime.bytewax.engine import initialize_snapshot_directory
from afterword.scoring.rubric import JudgeScore
from afterword.state.directory import open_state
from afterword.state.files import DailySpend, read_journal, read_json_file, write_json_file
from afterword.state.savepoint import Savepoint
from afterword.telemetry.counters import JudgeUsage
from tests.support.anthropic_server import DISCONNECT, Batch, build_error_response, build_verdict_response
from tests.support.command import run_replay
from tests.support.inputs import build_outcome, build_start, write_files
from tests.support.rows import filter_outcome_aggregates, get_final_aggregates
from tests.support.tasks import RUBRICS, build_outcome_task
from tests.support.waiting import wait_until

REQUEST = Request(build_outcome_task(), RUBRICS["outcome"])
REQUEST_COST_USD = 0.00005
REQUEST_BYTES = len(REQUEST.system + REQUEST.prompt) + 1000
FAST_LIMITS = BatchLimits(linger_s=0.02, poll_interval_s=0.002)


def build_inputs(indices):
    """Return a start event and an outcome for each of `indices`."""
    return [build(0, key=f"{index:04x}") for index in indices for build in (build_start, build_outcome)]


def build_tasks(indices):
    """Return a distinct judge task for each of `indices`, keyed by the index."""
    return [(index, build_outcome_task(*build_inputs([index]))) for index in indices]


def read_spend_usd(state_directory):
    return read_json_file(state_directory / "spend.json", DailySpend).usd


def wait_for_scored_keys(results, result_count):
    """Wait for `result_count` results, and return the sorted keys of those that are scores."""
    wait_until(lambda: len(results) >= result_count)
    return sorted(key for key, result in results if isinstance(result, JudgeScore))


@pytest.fixture
def start_executor(anthropic_server, anthropic_settings, tmp_path):
    """A function that starts an executor and submits tasks. Each call is a restart on the same state."""
    with ExitStack() as stack:

        def start_executor(indices, *, state_directory=tmp_path, daily_usd=10, limits=None, **options):
            executor = BatchJudgeExecutor(
                AnthropicBatchClient(anthropic_settings),
                journal=BatchJournal(state_directory / "batches.json"),
                budget=Budget(daily_usd, state_directory / "spend.json"),
                limits=replace(FAST_LIMITS, **limits or {}),
                **{"usage": JudgeUsage(), "retry_s": 60, "fail_fast": False} | options,
            )
            stack.enter_context(closing(executor)).rubrics = RUBRICS
            executor.submit(build_tasks(indices), results := deque())
            return executor, results

        yield start_executor


@pytest.mark.parametrize("limits", [{"max_requests": 2}, {"max_bytes": int(2.5 * REQUEST_BYTES)}])
def test_batches_respect_their_limits_and_cost_half(start_executor, anthropic_server, tmp_path, limits):
    _, results = start_executor([0, 0, 1, 2, 3, 4], usage=(usage := JudgeUsage()), limits=limits)
    assert wait_for_scored_keys(results, 6) == [0, 0, 1, 2, 3, 4]
    assert [len(batch.requests) for batch in anthropic_server.batches] == [2, 2, 1]
    assert usage.usd == read_spend_usd(tmp_path) == pytest.approx(5 * REQUEST_COST_USD)
    assert (usage.calls["answered"], usage.tokens) == (5, {"input": 2500, "output": 500})


@pytest.mark.parametrize(
    ("responses", "expected_reason"),
    [
        (["expired", "canceled", build_verdict_response(5)], None),
        ([build_error_response(529, "overloaded_error")] * 3, "provider_unavailable"),
        ([build_error_response(400, "invalid_request_error")], "request_rejected"),
    ],
)
def test_unbilled_request_has_up_to_three_attempts(
    start_executor, anthropic_server, responses, expected_reason
):
    anthropic_server.respond = lambda _: responses[len(anthropic_server.requests) - 1]
    _, results = start_executor([0])
    assert getattr(wait_until(lambda: results)[0][1], "reason", None) == expected_reason
    assert len(anthropic_server.batches) == len(responses)


@pytest.mark.parametrize("is_charge_journaled", [True, False])
def test_crash_before_the_commit_causes_no_second_charge(
    start_executor, anthropic_server, tmp_path, is_charge_journaled
):
    executor, results = start_executor(range(3))
    wait_for_scored_keys(results, 3)
    executor.close()
    if not is_charge_journaled:
        journal = read_journal(tmp_path / "batches.json")
        journal.batches[0].unpaid_fraction = 1
        write_json_file(tmp_path / "batches.json", journal)

    _, results = start_executor(range(3), limits={"retention_s": 1})
    assert wait_for_scored_keys(results, 3) == [0, 1, 2]
    wait_until(lambda: not read_journal(tmp_path / "batches.json").batches)
    assert len(anthropic_server.batches) == 1
    assert read_spend_usd(tmp_path) == pytest.approx(3 * REQUEST_COST_USD)


@pytest.mark.parametrize("response", [DISCONNECT, build_error_response(504)])
@pytest.mark.parametrize("is_created", [True, False])
def test_batch_with_a_lost_response_is_distinguished_from_foreign_batches(
    start_executor, anthropic_server, tmp_path, response, is_created
):
    def drop_first_response(create_batch):
        anthropic_server.on_create = lambda create_batch: create_batch()
        if is_created:
            create_batch()
        requests = [{"custom_id": custom_id, "params": build_message_params(REQUEST)} for custom_id in "ab"]
        anthropic_server.batches += [Batch(f"foreign_{index}", requests) for index in range(3)]
        return response

    anthropic_server.on_create = drop_first_response
    _, results = start_executor(range(2), limits={"listing_timeout_s": 0.2})
    assert wait_for_scored_keys(results, 2) == [0, 1]
    assert len(anthropic_server.batches) == 4
    assert read_spend_usd(tmp_path) == pytest.approx(2 * REQUEST_COST_USD)


def test_open_batch_reserves_budget_across_a_restart(start_executor, anthropic_server, tmp_path):
    daily_usd = 3.5 * REQUEST.max_cost_usd / 2
    anthropic_server.keeps_batches_open = True
    executor, _ = start_executor(range(5), daily_usd=daily_usd)
    wait_until(lambda: anthropic_server.batches)
    executor.close()

    executor, results = start_executor(range(100), daily_usd=daily_usd, fail_fast=True)
    call_count = len(anthropic_server.paths)
    wait_until(lambda: len(anthropic_server.paths) > call_count + 6)
    assert len(anthropic_server.get_submitted_ids()) == 3

    expensive_usage = {"usage": {"input_tokens": 0, "output_tokens": 3000}}
    anthropic_server.respond = lambda _: (200, build_verdict_response(5)[1] | expensive_usage)
    anthropic_server.keeps_batches_open = False
    wait_until(executor.has_stopped)
    assert len(results) == len(anthropic_server.get_submitted_ids()) > 3
    assert read_spend_usd(tmp_path) <= daily_usd


@pytest.mark.parametrize("hook_name", ["on_create", "respond"])
def test_spend_limit_pauses_judging_and_fails_no_task(start_executor, anthropic_server, hook_name):
    original_hook = getattr(anthropic_server, hook_name)
    error_response = build_error_response(400, "invalid_request_error", "your usage limits")
    setattr(anthropic_server, hook_name, lambda _: error_response)
    executor, results = start_executor(range(2), retry_s=0.5)
    wait_until(lambda: "spend limit" in executor.pause_reason)
    setattr(anthropic_server, hook_name, original_hook)
    assert wait_for_scored_keys(results, 2) == [0, 1]
    assert not executor.pause_reason


def test_fail_fast_reports_a_wrong_api_key_and_an_outage(start_executor, anthropic_server):
    anthropic_server.on_create = lambda _: build_error_response(401)
    with pytest.raises(AfterwordError, match="check the key"):
        wait_until(start_executor([0], fail_fast=True)[0].has_stopped)
    anthropic_server.on_create = lambda _: build_error_response(500)
    _, results = start_executor([0], fail_fast=True, retry_s=0.2, limits={"listing_timeout_s": 0.05})
    assert wait_until(lambda: results)[0][1].reason == "provider_unavailable"


def test_open_batch_survives_savepoints_and_is_charged_once(start_executor, anthropic_server, tmp_path):
    def build_members(size):
        peers = tuple("abc"[:size])
        return [(tmp_path / f"{size}-{index}", Cluster(peers, index)) for index in range(size)]

    anthropic_server.keeps_batches_open = True
    with open_state(*build_members(1)[0], "agent", 60, initialize_snapshot_directory) as state:
        executor, _ = start_executor(range(4), state_directory=state.path)
        wait_until(lambda: anthropic_server.batches)
        executor.close()
        state.update_manifest(is_stopped=True)
    for old_size, new_size in ((1, 3), (3, 2)):
        savepoint = Savepoint(str(tmp_path / f"from-{old_size}"))
        for directory, cluster in build_members(old_size):
            with open_state(directory, cluster, "agent", 60, initialize_snapshot_directory) as state:
                savepoint.save(state, cluster)
        for directory, cluster in build_members(new_size):
            with open_state(directory, cluster, "agent", 60, initialize_snapshot_directory) as state:
                savepoint.restore(state, cluster, rewound=False)

    anthropic_server.keeps_batches_open = False
    for (directory, _), indices in zip(build_members(2), ([0], [1, 2, 3]), strict=True):
        _, results = start_executor(indices, state_directory=directory)
        assert wait_for_scored_keys(results, len(indices)) == indices
    assert len(anthropic_server.batches) == 1
    total_usd = sum(read_spend_usd(directory) for directory, _ in build_members(2))
    assert total_usd == pytest.approx(4 * REQUEST_COST_USD)


def test_cached_verdict_is_not_requested(start_executor, anthropic_server):
    cached_id = Request(build_tasks([0])[0][1], RUBRICS["outcome"]).verdict_id
    cache = {cached_id: Reply('{"score": 5, "rationale": ""}')}
    _, results = start_executor(range(2), get_cached_reply=lambda request: cache.get(request.verdict_id))
    assert wait_for_scored_keys(results, 2) == [0, 1]
    assert len(anthropic_server.get_submitted_ids()) == 1


class MissingBatchClient:
    """A batch client whose first batch can never be found, and whose later batches end immediately."""

    price_factor = 0.5
    batch_count = 0

    async def create_batch(self, requests):
        self.batch_count += 1
        return str(self.batch_count)

    async def fetch_results(self, batch_id, custom_ids, price, *, missing_ok):
        if batch_id != "1":
            return dict.fromkeys(custom_ids, Reply('{"score": 5, "rationale": ""}'))
        if missing_ok:
            return {}
        raise TransientError("not found")


def test_missing_batch_is_sent_again_only_after_it_expires(loop, tmp_path):
    client, journal = MissingBatchClient(), BatchJournal(tmp_path / "batches.json")
    executor = BatchJudgeExecutor(
        client,
        journal=journal,
        budget=Budget(10, tmp_path / "spend.json", loop.clock),
        usage=JudgeUsage(),
        retry_s=900,
        fail_fast=False,
        clock=loop.clock,
        runner=loop,
    )
    with closing(executor):
        executor.rubrics = RUBRICS
        executor.submit(build_tasks([0]), results := deque())
        loop.advance(25 * 3600)
        assert (client.batch_count, len(results), executor.pause_reason) == (1, 0, "not found")

        assert loop.run_until(lambda: results, timeout_s=300)[0][1].score == 5
        assert (client.batch_count, executor.pause_reason) == (2, "")
        loop.run_until(lambda: not journal.batches, timeout_s=3600 + 300)


def test_replay_judges_in_batches(anthropic_server, tmp_path):
    settings = {"judge_provider": "anthropic", "judge_batches": True}
    rows, _ = run_replay(write_files(tmp_path, build_inputs(range(5))), tmp_path / "out", **settings)
    assert len(rows["verdicts"]) == len(anthropic_server.get_submitted_ids()) == 5


def test_kill_with_an_open_and_an_unconfirmed_batch_loses_nothing_and_pays_once(
    fake, anthropic_server, service
):
    server, killed, state_directory = anthropic_server, threading.Event(), service.members[0]["state_dir"]
    journal_file = state_directory / "batches.json"

    def count_confirmed_requests():
        return sum(len(batch.requests) for batch in read_journal(journal_file).batches if batch.id)

    def get_judged_counts(rows):
        return [
            window["judged"]
            for window in get_final_aggregates(filter_outcome_aggregates(rows["aggregates"])).values()
        ]

    server.keeps_batches_open = True
    service.set_up(judge_provider="anthropic", judge_batches=True).publish(build_inputs(range(10)))
    service.start()
    service.wait_until(lambda _: count_confirmed_requests() == 10)

    server.on_create = lambda create_batch: (create_batch(), killed.wait(60), DISCONNECT)[-1]
    service.publish(build_inputs(range(10, 20)))
    service.wait_until(lambda _: len(server.get_submitted_ids()) > 10)
    service.close()
    killed.set()
    assert not read_journal(journal_file).batches[-1].id

    server.on_create, server.keeps_batches_open = lambda create_batch: create_batch(), False
    service.start()
    service.wait_until(lambda rows: get_judged_counts(rows) == [20])
    service.stop()
    verdict_ids = [row["row_id"] for row in service.read_rows()["verdicts"]]
    assert len(verdict_ids) == 20
    assert sorted(server.get_submitted_ids()) == sorted(f"{verdict_id}-0" for verdict_id in set(verdict_ids))
    assert read_spend_usd(state_directory) == pytest.approx(20 * REQUEST_COST_USD)
