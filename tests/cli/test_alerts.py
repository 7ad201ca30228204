"""End-to-end tests of pass rates, alerts and release standings."""

import json
from collections import defaultdict
from itertools import count, islice
from random import Random

import pytest

from afterword.aggregation.estimators import Moments, estimate_pass_rate, sum_moments
from afterword.rates import combine
from afterword.scoring.sampling import compute_sample_hash
from afterword.telemetry.liveness import LivenessProbe
from afterword.telemetry.server import create_telemetry_app
from tests.simulation.service import SimulatedService
from tests.support.anthropic_server import build_error_response, build_verdict_response
from tests.support.command import run_replay
from tests.support.inputs import build_turn, build_turn_outcome, get_now_s, to_epoch_ms, write_files
from tests.support.rows import index_by_row_id, sum_aggregate_fields, to_multiset
from tests.support.telemetry import fetch_endpoint, read_simulated_metric

HOUR_S = 3600
TURNS_ONLY = {"turns_subscription": "turns", "traces_subscription": "", "outcomes_subscription": ""}

_NO_ACTIVATION_SCORERS = """
checks.no_error.enabled = false
checks.tools_ok.enabled = false
rubrics.response.enabled = false
outcomes.horizon_s = 6
"""
SINGLE_SCORER_CONFIGS = {
    "no_bad_outcome": _NO_ACTIVATION_SCORERS + "rubrics.outcome.enabled = false\noutcomes.bad = ['reopened']",
    "outcome": _NO_ACTIVATION_SCORERS,
}
"""By outcome scorer, a config file that enables no other scorer."""


def replay_inputs(directory, inputs, *args, config="", **settings):
    """Replay `inputs` with the config file text `config`, and return the rows by stream."""
    (config_path := directory / "afterword.toml").write_text(config)
    files = write_files(directory, inputs)
    return run_replay(files, directory / "out", *args, config=config_path, **settings)[0]


def filter_aggregates(rows, scorer, **fields):
    """Return the aggregates of `scorer` that have the values in `fields`."""
    return [row for row in rows["aggregates"] if (fields | {"scorer": scorer}).items() <= row.items()]


def filter_regressions(rows):
    return [row for row in rows["alerts"] if row["alert"] == "regression"]


def build_scored_turn(time_s, turn_id, passes, **fields):
    """Return a turn that both `tools_ok` and the offline judge pass if `passes`, and otherwise fail."""
    return build_turn(time_s, turn_id, tool_calls=["a"], tool_errors=[] if passes else ["a"], **fields)


def test_weighted_pass_rates_match_the_documented_example(tmp_path):
    """A quarter of the traffic is billing. All of r41 is judged, and a third of r42's how-to turns."""
    turn_ids = map(str, count())

    def take_turn_ids(id_count, sample_rate, is_sampled):
        matching_ids = (
            turn_id for turn_id in turn_ids if (compute_sample_hash("", turn_id) < sample_rate) == is_sampled
        )
        return list(islice(matching_ids, id_count))

    def build_turns(release, slice_name, sampled_count, pass_count, unsampled_count=0):
        sample_rate = 1 / 3 if slice_name == "howto" else 1
        selected_ids = take_turn_ids(sampled_count, sample_rate, is_sampled=True)
        selected_ids += take_turn_ids(unsampled_count, sample_rate, is_sampled=False)
        return [
            build_scored_turn(0, turn_id, index < pass_count, release=release, slice=slice_name)
            for index, turn_id in enumerate(selected_ids)
        ]

    def replay_pass_rates(turns, release, **settings):
        rows = replay_inputs(tmp_path, turns, **settings)
        return {
            row["slice"]: [row["pass_rate"], row["pass_rate_low"], row["pass_rate_high"]]
            for row in filter_aggregates(rows, "response", release=release)
        }

    turns = build_turns("r41", "billing", 600, 534) + build_turns("r41", "howto", 1800, 1674)
    assert replay_pass_rates(turns, "r41")["*"] == pytest.approx([0.92, 0.908, 0.930], abs=5e-4)

    turns = build_turns("r42", "billing", 300, 246) + build_turns("r42", "howto", 300, 285, 600)
    pass_rates = replay_pass_rates(turns, "r42", judge_sample_rates=f"howto={1 / 3}")
    assert pass_rates["billing"] == pytest.approx([0.82, 0.772567, 0.859342], abs=1e-6)
    assert pass_rates["howto"] == pytest.approx([0.95, 0.919, 0.969], abs=5e-4)
    assert pass_rates["*"][0] == pytest.approx(0.9175)


def test_regression_fires_in_the_third_golden_window(tmp_path):
    """In each window, sessions of five turns give (n, S, Q) = (10, 3, 1.8) against (30, 3, 1.4)."""
    session_failure_counts = {
        "r42": [5, 2, 2, 2, 2, 2] + [0] * 4,
        "r41": [4, 3, 2, 1, 1, 1, 1, 1, 1] + [0] * 21,
    }
    turns = [
        build_turn(
            hour * HOUR_S + turn_index,
            f"{release}-{hour}-{session_index}-{turn_index}",
            session_id=f"{release}-{hour}-{session_index}",
            release=release,
            error=turn_index < failure_count,
            final_text="",
            user_text="",
        )
        for hour in range(4)
        for release, failure_counts in session_failure_counts.items()
        for session_index, failure_count in enumerate(failure_counts)
        for turn_index in range(5)
    ]
    [alert] = replay_inputs(tmp_path, turns)["alerts"]
    assert alert["event_time_ms"] == to_epoch_ms(3 * HOUR_S)
    assert (alert["threshold"], alert["sessions"]) == (20, 30)
    assert alert["evidence"] == pytest.approx(31.82597, abs=1e-5)
    assert (alert["pass_rate"], alert["baseline_pass_rate"]) == pytest.approx((0.7, 0.9))
    failed_ids = {turn["turn_id"] for turn in turns if turn["error"] and turn["release"] == "r42"}
    assert set(alert["trace_ids"]) <= failed_ids


@pytest.fixture
def correlated_turns():
    """Return the turns of 400 sessions that span slices and windows, with correlated failures."""
    random, turns = Random(0), []
    for session_index in range(400):
        start_s, release = random.randrange(3 * HOUR_S), random.choice(["r1", "r2"])
        pass_probability = random.choice([0.2, 1, 1 if release == "r1" else 0.2])
        turns += [
            build_scored_turn(
                start_s + 200 * turn_index,
                f"{session_index}-{turn_index}",
                random.random() < pass_probability,
                session_id=f"s{session_index}",
                slice=random.choice("ab"),
                release=release,
            )
            for turn_index in range(random.randint(1, 8))
        ]
    return turns


def compute_session_moments(turns):
    """Return the unweighted moments of `turns`, with one cluster for each session and hourly window."""
    clusters = defaultdict(list)
    for turn in turns:
        clusters[turn["session_id"], turn["at"] // HOUR_S].append(not turn["tool_errors"])
    return sum_moments(
        Moments(
            weighted_judged=len(results),
            weighted_passed=sum(results),
            sum_mm=len(results) ** 2,
            sum_my=len(results) * sum(results),
            sum_yy=sum(results) ** 2,
        )
        for results in clusters.values()
    )


def test_combined_aggregates_give_intervals_clustered_by_session(tmp_path, correlated_turns):
    rows = replay_inputs(tmp_path, correlated_turns, judge_sample_rate=0.5)
    sampled_ids = {row["trace_id"] for row in rows["verdicts"]}
    for scorer, slice_name in [("tools_ok", "a"), ("tools_ok", "*"), ("response", "a")]:
        moments = compute_session_moments(
            turn
            for turn in correlated_turns
            if turn["release"] == "r1"
            and slice_name in ("*", turn["slice"])
            and (scorer == "tools_ok" or turn["turn_id"] in sampled_ids)
        )
        actual = combine(filter_aggregates(rows, scorer, slice=slice_name, release="r1"))
        expected = estimate_pass_rate(moments)
        assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high))
        assert actual.effective_n < 0.7 * moments.weighted_judged
    assert {row["status"] for row in rows["aggregates"]} == {"ok", "not_enough_data"}


@pytest.mark.parametrize("judge_one_turn", [False, True])
def test_rows_are_independent_of_line_order(tmp_path, correlated_turns, judge_one_turn):
    shuffled_turns = Random(1).sample(correlated_turns, len(correlated_turns))
    rows = replay_inputs(tmp_path, correlated_turns, judge_one_turn=judge_one_turn)
    shuffled_rows = replay_inputs(tmp_path, shuffled_turns, judge_one_turn=judge_one_turn)
    assert "tools_ok" in {row["scorer"] for row in filter_regressions(rows)}
    for stream in rows:
        assert to_multiset(shuffled_rows[stream]) == to_multiset(rows[stream]), stream


def test_judge_one_turn_weights_the_verdict_by_session_length(tmp_path, correlated_turns):
    rows = replay_inputs(tmp_path, correlated_turns, judge_one_turn=True, judge_sample_rate=0.5)
    for row in rows["verdicts"]:
        assert row["weight"] == 2 * sum(turn["session_id"] == row["session_id"] for turn in correlated_turns)
    session_count = len({row["session_id"] for row in rows["verdicts"]})
    assert 150 < session_count == len(rows["verdicts"]) < 250
    totals = sum_aggregate_fields(rows["aggregates"], "response", "judged", "pending", "joined")
    assert totals == (session_count, 0, len(correlated_turns))


def test_recorded_dialogues_of_one_agent_raise_no_alert(recorded, tmp_path):
    turns, labels = (
        map(json.loads, (recorded.with_name("airline") / name).read_text().splitlines())
        for name in ("turns.jsonl", "labels.jsonl")
    )
    inputs = [
        *{turn["turn_id"]: turn for turn in turns}.values(),
        *(label | {"scenario": "task", "event_time_ms": to_epoch_ms(4.9 * 86_400)} for label in labels),
    ]
    rows = replay_inputs(tmp_path, inputs, config="[outcomes]\nbad = ['fail']")
    assert sum_aggregate_fields(rows["aggregates"], "no_bad_outcome", "judged") == (100,)
    assert len(rows["joined"]) == 100
    assert rows["alerts"] == []


def test_judge_outage_raises_judge_errors_alert_and_no_regression(tmp_path, anthropic_server):
    anthropic_server.respond = lambda request: (
        build_error_response(400) if "Outage" in str(request) else build_verdict_response(5)
    )
    turns = [
        build_turn(
            hour * HOUR_S + index,
            f"{hour}-{index}",
            release=f"r{index % 2}",
            user_text="Outage" if hour == 1 and index % 8 else "Hi",
        )
        for hour in range(3)
        for index in range(24)
    ]
    rows = replay_inputs(tmp_path, turns, judge_provider="anthropic")
    assert [(row["alert"], row["state"]) for row in rows["alerts"]] == [
        ("judge_errors", "firing"),
        ("judge_errors", "resolved"),
    ]
    assert {row["pass_rate"] for row in filter_aggregates(rows, "response")} == {1, None}
    assert max(row["judge_error_rate"] for row in filter_aggregates(rows, "response")) == 1


@pytest.mark.parametrize("baseline", ["old", "new"])
@pytest.mark.parametrize(("candidate_bad_rate", "regression_count"), [(0.2, 0), (0.5, 2)])
def test_releases_are_compared_at_equal_maturity(tmp_path, baseline, candidate_bad_rate, regression_count):
    """A good outcome arrives after a minute, and a bad one after hours. The baseline's bad rate is 0.2."""
    random, inputs = Random(0), []
    for index in range(2400):
        time_s, release = 36 * index, "new" if index > 1200 and index % 2 else "old"
        if random.random() < (0.2 if release == baseline else candidate_bad_rate):
            outcome = build_turn_outcome(time_s + random.uniform(3, 6) * HOUR_S, "reopened", str(index))
        else:
            outcome = build_turn_outcome(time_s + 60, "fine", str(index))
        inputs += build_turn(time_s, str(index), release=release, user_text="", final_text=""), outcome
    config = "[outcomes]\nbad = ['reopened']\nhorizon_s = 21600"
    as_of = str(to_epoch_ms(24 * HOUR_S))
    rows = replay_inputs(tmp_path, inputs, "--as-of", as_of, config=config, baseline_release=baseline)
    assert len(filter_regressions(rows)) == regression_count
    new_release_windows = filter_aggregates(rows, "no_bad_outcome", slice="*", release="new")
    assert [row["maturity"] for row in new_release_windows][::11] == [1, 0]
    assert new_release_windows[-1]["pass_rate"] is None


def build_outcome_regression(time_s):
    """Return 60 turns each of r1 and r2 at `time_s`, with outcomes. 3 of r1's are bad, and 50 of r2's."""
    inputs = []
    for release, bad_count in [("r1", 3), ("r2", 50)]:
        for index in range(60):
            turn_id, label = f"{time_s}-{release}-{index}", "reopened" if index < bad_count else "fine"
            inputs += build_turn(time_s, turn_id, release=release), build_turn_outcome(time_s, label, turn_id)
    return inputs


def assert_only_scorer_regressed(rows, scorer):
    """Assert that `scorer` is the only scorer in `rows`, and that one regression of r2 is firing on it."""
    assert {row["scorer"] for row in rows["aggregates"]} == {scorer}
    assert [(row["scorer"], row["release"], row["state"]) for row in filter_regressions(rows)] == [
        (scorer, "r2", "firing")
    ]


@pytest.mark.parametrize("scorer", SINGLE_SCORER_CONFIGS)
def test_replay_fires_a_regression_with_only_an_outcome_scorer(tmp_path, scorer):
    inputs = [record for hour in range(3) for record in build_outcome_regression(hour * HOUR_S)]
    rows = replay_inputs(tmp_path, inputs, config=SINGLE_SCORER_CONFIGS[scorer])
    assert_only_scorer_regressed(rows, scorer)


@pytest.mark.parametrize("scorer", SINGLE_SCORER_CONFIGS)
def test_service_fires_a_regression_with_only_an_outcome_scorer(tmp_path, scorer):
    config = SINGLE_SCORER_CONFIGS[scorer]
    with SimulatedService(tmp_path, config=config, window_s=2, session_idle_s=1) as service:
        service.start()
        for _ in range(3):
            service.publish(build_outcome_regression(service.now_s))
            service.advance(2)
        assert_only_scorer_regressed(service.advance(30), scorer)


def build_error_regression(time_s):
    """Return 30 sessions of two turns each for r1 and r2, at `time_s`. 50 of r2's turns have an error."""
    return [
        build_turn(
            time_s,
            f"{time_s}-{release}-{index}",
            release=release,
            session_id=f"{time_s}-{release}-{index // 2}",
            error=index < 50 and release == "r2",
        )
        for release in ("r1", "r2")
        for index in range(60)
    ]


def get_standing(service, release):
    """Return the body that process 0 of the simulated `service` serves at `/standing` for `release`."""
    app = create_telemetry_app(LivenessProbe(service.status, lambda: False, []))
    return app.test_client().get("/standing", query_string={"release": release}).json


def test_regression_fires_once_across_a_crash_and_a_window_revision(tmp_path):
    with SimulatedService(tmp_path, process_count=2, window_s=2, session_idle_s=1, **TURNS_ONLY) as service:
        service.start()
        service.publish(build_error_regression(0))
        service.run_until(lambda rows: len(rows["alerts"]) >= 2)
        assert get_standing(service, "r2")["standing"] == "regression"
        assert get_standing(service, "r3")["standing"] == "not_enough_data"
        assert read_simulated_metric(service, "afterword_release_standing")["r2", "regression"] == 1

        service.crash()
        service.start()
        service.publish(build_error_regression(0.001) + build_error_regression(service.now_s))
        rows = service.advance(60)
        assert sum_aggregate_fields(rows["aggregates"], "response", "judged") == (360,)
        assert get_standing(service, "r2")["sessions"]["response"] == 60
    regressions = index_by_row_id(filter_regressions(rows)).values()
    assert sorted(row["scorer"] for row in regressions if row["state"] == "firing") == [
        "no_error",
        "response",
    ]


def test_cluster_serves_the_standing_over_http(fake, service):
    service.set_process_count(2).enable_http().set_up(("turns",), **TURNS_ONLY)
    service.start(window_s=2, session_idle_s=1)
    service.publish(build_error_regression(get_now_s()))
    service.wait_until(lambda rows: len(rows["alerts"]) >= 2)

    member = service.members[0]
    for release, expected in [("r2", "regression"), ("r3", "not_enough_data")]:
        assert json.loads(fetch_endpoint(member, f"/standing?release={release}")[1])["standing"] == expected
    _, metrics = fetch_endpoint(member, "/metrics")
    assert 'afterword_release_standing{release="r2",standing="regression"} 1' in metrics
