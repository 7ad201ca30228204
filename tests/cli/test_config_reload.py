"""Tests of edits to the config file while the simulated service runs, or between two of its runs."""

import logging
from collections import defaultdict

import pytest

from afterword.clock import format_rfc3339
from afterword.judge.provider import AccountError, TransientError
from tests.simulation.service import SimulatedService
from tests.support.command import isolate_user_imports
from tests.support.inputs import build_turn, build_turn_outcome, to_epoch_ms
from tests.support.rows import get_final_aggregates, sum_aggregate_fields
from tests.support.scripted_provider import ScriptedProvider, build_reply

RELOAD_DELAY_S = 4
"""An upper bound on the time from an edit of the config file to its reload."""
OPUS_RESPONSE_RUBRIC = "[rubrics.response]\nmodel = 'claude-opus-5-5'\n"


def reject_opus(request):
    """Return a passing reply, or raise as the API does for an unknown model if `request` is for Opus."""
    if "opus" in request.model:
        raise AccountError("the model does not exist")
    return build_reply(request)


def raise_overloaded(_request):
    raise TransientError("overloaded")


def get_alert_states(rows):
    return {(row["alert"], row["state"]) for row in rows["alerts"]}


def sum_by_version(rows, scorer, *fields):
    """Return the totals of `fields` for each version of `scorer`, in the order of their first aggregates."""
    aggregates_by_version = defaultdict(list)
    for row in rows["aggregates"]:
        if row["scorer"] == scorer:
            aggregates_by_version[row["judge_prompt_version"]].append(row)
    return [
        sum_aggregate_fields(aggregates, scorer, *fields) for aggregates in aggregates_by_version.values()
    ]


def test_valid_edit_is_applied_invalid_edit_is_refused_and_override_expires(tmp_path, caplog):
    def edit_config(text, expected_log):
        caplog.clear()
        service.write_config(text)
        service.run_until(lambda _: expected_log in caplog.text, RELOAD_DELAY_S)

    def get_sample_weights(id_prefix):
        service.publish([build_turn(service.now_s, f"{id_prefix}-{index}") for index in range(40)])
        return {row["weight"] for row in service.advance(10)["verdicts"] if id_prefix in row["trace_id"]}

    caplog.set_level(logging.INFO, "afterword")
    provider = ScriptedProvider(reject_opus)
    with SimulatedService(
        tmp_path, config=OPUS_RESPONSE_RUBRIC, provider=provider, judge_provider="anthropic"
    ) as service:
        service.start()
        service.publish([build_turn(0, f"queued-{index}") for index in range(5)])
        service.run_until(lambda rows: ("judge_paused", "firing") in get_alert_states(rows))

        edit_config("[judge]\nsample_rate = 0.5", "applied")
        rows = service.run_until(lambda rows: len(rows["verdicts"]) == 5)
        assert {(row["weight"], row["judge_model"]) for row in rows["verdicts"]} == {(1, "claude-haiku-5-5")}

        edit_config("[judge]\nsample_rate = 50", "refused")
        assert get_sample_weights("after-refusal") == {2}

        expiry = format_rfc3339(to_epoch_ms(service.now_s + 60))
        override = f"[[judge.overrides]]\nuntil = {expiry}\nsample_rate = 0.25"
        edit_config(f"[judge]\nsample_rate = 0.5\n{override}", "sample_rate=0.25")
        assert get_sample_weights("during-override") == {4}
        service.advance(60)
        assert "sample_rate=0.5" in caplog.text.partition("sample_rate=0.25")[2]
        assert get_sample_weights("after-override") == {2}

    assert get_alert_states(rows) >= {
        (alert, state) for alert in ("judge_paused", "config_refused") for state in ("firing", "resolved")
    }
    assert rows["judge_errors"] == []


def test_promoted_rubric_counts_queued_rows_once_and_unknown_model_blocks_no_other(tmp_path, caplog):
    def sum_fields(scorer, *fields):
        return sum_aggregate_fields(service.rows["aggregates"], scorer, *fields)

    caplog.set_level(logging.INFO, "afterword")
    config = (
        OPUS_RESPONSE_RUBRIC
        + "[rubrics.tone]\ncriteria = 'Old'\n[rubrics.next]\nscorer = 'tone'\ncriteria = 'New'"
    )
    provider = ScriptedProvider(raise_overloaded)
    with SimulatedService(
        tmp_path, config=config, provider=provider, judge_provider="anthropic", window_s=10
    ) as service:
        service.publish([build_turn(0, str(index)) for index in range(40)])
        service.start()
        service.run_until(lambda _: sum_fields("tone", "pending") == (80,))
        service.write_config(OPUS_RESPONSE_RUBRIC + "[rubrics.tone]\ncriteria = 'New'")
        service.run_until(lambda _: "rubrics outcome, response, tone\n" in caplog.text, RELOAD_DELAY_S)

        provider.respond = reject_opus
        service.run_until(lambda _: sum_fields("response", "judge_errors") == (40,))
        rows = service.run_until(lambda _: sum_fields("tone", "pending", "judged") == (0, 40))
    assert sorted(
        (row["judged"], row["unsampled"])
        for row in get_final_aggregates(rows["aggregates"]).values()
        if (row["scorer"], row["slice"]) == ("tone", "*")
    ) == [(0, 40), (40, 0)]


def test_custom_check_keeps_the_version_of_its_loaded_code_across_a_reload(tmp_path):
    def write_check(result):
        (tmp_path / "custom_checks.py").write_text(f"def is_polite(activation):\n    return {result}\n")

    def score_turns(turn_count):
        service.publish([build_turn(service.now_s, f"{turn_count}-{index}") for index in range(turn_count)])
        return sum_by_version(service.advance(12), "polite", "judged", "passed")

    write_check(True)
    config = "[checks.polite]\nfunction = 'custom_checks:is_polite'\n"
    with isolate_user_imports(), SimulatedService(tmp_path, config=config, window_s=2) as service:
        service.start()
        assert score_turns(1) == [(1, 1)]

        write_check(False)
        service.write_config(config + "# An edit that triggers a reload.")
        service.advance(RELOAD_DELAY_S)
        assert score_turns(2) == [(3, 3)]


@pytest.mark.parametrize("restarts", [False, True], ids=["reload", "restart"])
@pytest.mark.parametrize(
    ("old_labels", "new_labels", "expected_pass_counts"),
    [
        pytest.param(["reopened"], ["reopened", "chargeback"], (3, 0), id="label_added"),
        pytest.param(["reopened", "chargeback"], ["reopened"], (1, 1), id="label_removed"),
    ],
)
def test_editing_bad_labels_does_not_change_scores_of_the_old_version(
    tmp_path, old_labels, new_labels, expected_pass_counts, restarts
):
    def format_config(bad_labels):
        return f"[outcomes]\nbad = {bad_labels}\nhorizon_s = 30"

    def publish_outcome(label, turn_id):
        service.publish([build_turn_outcome(service.now_s, label, turn_id)])

    old_turn_ids = ["chargeback-before-edit", "chargeback-after-edit", "reopened", "no-outcome"]
    with SimulatedService(tmp_path, config=format_config(old_labels), window_s=2) as service:
        service.start()
        service.publish([build_turn(service.now_s, turn_id) for turn_id in old_turn_ids])
        publish_outcome("chargeback", "chargeback-before-edit")
        service.run_until(lambda rows: sum_by_version(rows, "no_bad_outcome", "pending") == [(4,)])

        if restarts:
            service.stop()
        service.write_config(format_config(new_labels))
        if restarts:
            service.start()
        service.advance(RELOAD_DELAY_S)

        service.publish([build_turn(service.now_s, "new-version")])
        publish_outcome("chargeback", "new-version")
        publish_outcome("chargeback", "chargeback-after-edit")
        publish_outcome("reopened", "reopened")
        rows = service.advance(40)
    old_pass_count, new_pass_count = expected_pass_counts
    assert sum_by_version(rows, "no_bad_outcome", "judged", "passed", "pending") == [
        (4, old_pass_count, 0),
        (1, new_pass_count, 0),
    ]
