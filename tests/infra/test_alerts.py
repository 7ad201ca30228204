"""Tests the alert rules with `promtool test rules`, on synthetic series of healthy and faulty services."""

import yaml

DURATION_HOURS = 27
STEP_MINUTES = 2


def count_steps(hours):
    """Return the number of samples in `hours`."""
    return round(60 * hours / STEP_MINUTES)


def build_counter(per_minute, final_per_minute=None, final_hours=2):
    """Return counter values that rise by `per_minute`, then by `final_per_minute` for `final_hours`."""
    initial_steps = count_steps(DURATION_HOURS - final_hours)
    increment = per_minute * STEP_MINUTES
    final_increment = increment if final_per_minute is None else final_per_minute * STEP_MINUTES
    tail = f"{increment * initial_steps}+{final_increment}x{count_steps(final_hours)}"
    return f"0+{increment}x{initial_steps - 1} {tail}"


def build_gauge(value, final_values=None):
    """Return gauge values that stay at `value`, with `final_values` for the last two hours if provided."""
    tail = f"{value}x{count_steps(2)}" if final_values is None else final_values
    return f"{value}x{count_steps(DURATION_HOURS - 2) - 1} {tail}"


def format_series(metric, **labels):
    """Return the Prometheus series name of `metric` with `labels`."""
    pairs = ", ".join(f'{label}="{value}"' for label, value in {"job": "afterword", **labels}.items())
    return f"{metric if metric == 'up' else f'afterword_{metric}'}{{{pairs}}}"


def build_idle_series(input_name, subscription, hours, **labels):
    """Return the idle-time series of a `subscription` that received no message in the last `hours`."""
    values = build_counter(0, 60, final_hours=hours)
    return {format_series("silence_seconds", input=input_name, subscription=subscription, **labels): values}


TRACES = format_series("messages_total", input="traces")
OUTCOMES = format_series("messages_total", input="outcomes")
TRACE_DEAD_LETTERS = format_series("dead_letters_total", input="traces")
OUTCOME_DEAD_LETTERS = format_series("dead_letters_total", input="outcomes")
VERDICTS = format_series("rows_total", stream="verdicts")
JUDGE_ERRORS = format_series("rows_total", stream="judge_errors")
OUTCOME_LAG = format_series("watermark_lag_seconds", input="outcomes", subscription="s")
UNACKED_AGE_METRIC = "pubsub_googleapis_com:subscription_oldest_unacked_message_age"
BIGQUERY_AGE = UNACKED_AGE_METRIC + '{subscription_id="afterword-joined-bigquery"}'
HEALTHY_SERIES = {
    format_series("up"): build_gauge(1),
    format_series("uptime_seconds"): build_counter(60),
    format_series("commit_age_seconds"): build_gauge(0.3),
    OUTCOME_LAG: build_gauge(30),
    TRACES: build_counter(600),
    OUTCOMES: build_counter(60),
    TRACE_DEAD_LETTERS: build_counter(1),
    OUTCOME_DEAD_LETTERS: build_counter(0),
    **build_idle_series("traces", "t", 0),
    **build_idle_series("outcomes", "s", 0),
    format_series("activations_waiting"): build_gauge(5000),
    format_series("judge_queue"): build_gauge(3),
    format_series("judge_budget_left_usd"): build_gauge(4),
    format_series("judge_calls_total", result="answered"): build_counter(50),
    format_series("judge_calls_total", result="failed"): build_counter(1),
    format_series("fates_total", fate="activation_answered"): build_counter(50),
    format_series("fates_total", fate="activation_unanswered"): build_counter(50),
    format_series("rows_total", stream="joined"): build_counter(58),
    format_series("rows_total", stream="orphaned_outcomes"): build_counter(2),
    VERDICTS: build_counter(49),
    JUDGE_ERRORS: build_counter(1),
    BIGQUERY_AGE: build_gauge(2),
}
# The expected alert, if any, and the series that replace or extend HEALTHY_SERIES.
SCENARIOS = [
    (None, {}),
    (None, {format_series("uptime_seconds"): build_gauge(9000, "0+120x60"), TRACES: build_counter(600, 100)}),
    (None, {OUTCOMES: build_counter(60, 0, final_hours=22)} | build_idle_series("outcomes", "s", 22)),
    (None, build_idle_series("traces", "other", 5)),
    (None, build_idle_series("traces", "t", 10, instance="idle")),
    (None, {VERDICTS: build_counter(0), JUDGE_ERRORS: build_counter(0)}),
    (None, {OUTCOMES: build_counter(0.01), OUTCOME_DEAD_LETTERS: build_gauge(0, "1x60")}),
    (None, {OUTCOMES: build_counter(0), OUTCOME_LAG: "_"}),
    ("Down", dict.fromkeys(HEALTHY_SERIES, "_")),
    ("Down", {format_series("up", instance="second"): build_gauge(1, "0x60")}),
    ("Restarting", {format_series("uptime_seconds"): build_gauge(9000, "100 5 " * 31)}),
    (
        "Restarting",
        {format_series("uptime_seconds"): build_gauge(9000, "0+120x5 60+120x4 " * 6)},
    ),  # Every 11 minutes.
    ("NotCommitting", {format_series("commit_age_seconds"): build_gauge(0.3, "0+120x60")}),
    ("Lagging", {OUTCOME_LAG: build_gauge(30, "30+120x60")}),
    ("NoActivations", {TRACES: build_counter(600, 0), TRACE_DEAD_LETTERS: build_counter(0)}),
    (
        "NoOutcomes",
        {OUTCOMES: build_counter(60, 0, final_hours=23.5)} | build_idle_series("outcomes", "s", 23.5),
    ),
    ("SubscriptionSilent", build_idle_series("traces", "other", 7)),
    ("SubscriptionSilent", build_idle_series("turns", "other", 7)),
    ("SubscriptionSilent", build_idle_series("outcomes", "other", 23.5)),
    ("JudgeFailing", {format_series("judge_calls_total", result="failed"): build_counter(1, 30)}),
    ("JudgeFailing", {JUDGE_ERRORS: build_counter(1, 30)}),
    (
        "NoVerdicts",
        {
            VERDICTS: build_counter(0.05, 0, final_hours=3),
            JUDGE_ERRORS: build_counter(0, 0.05, final_hours=3),
        },
    ),
    ("JudgeBehind", {format_series("judge_queue"): build_gauge(3, "3+50x60")}),
    ("BudgetSpent", {format_series("judge_budget_left_usd"): build_gauge(4, "0x60")}),
    ("NoOutcomeRising", {format_series("fates_total", fate="activation_unanswered"): build_counter(50, 150)}),
    ("OrphansRising", {format_series("rows_total", stream="orphaned_outcomes"): build_counter(2, 20)}),
    ("OrphansRising", {format_series("rows_total", stream="joined"): build_counter(0)}),
    ("DeadLettersRising", {TRACE_DEAD_LETTERS: build_counter(1, 20)}),
    ("DeadLettersRising", {OUTCOMES: build_counter(2), OUTCOME_DEAD_LETTERS: build_counter(0, 2)}),
    (
        "DeadLettersRising",
        {OUTCOMES: build_counter(0.05), OUTCOME_DEAD_LETTERS: build_counter(0, 0.05, final_hours=6)},
    ),
    ("BigQueryBehind", {BIGQUERY_AGE: build_gauge(2, "0+120x60")}),
]


def test_each_scenario_fires_only_the_expected_alert(run_tool, infra_directory, tmp_path):
    rules = infra_directory / "alerts" / "rules.yaml"
    alerts = {rule["alert"] for rule in yaml.safe_load(rules.read_text())["groups"][0]["rules"]}
    assert alerts == {f"Afterword{alert}" for alert, _ in SCENARIOS if alert}

    tests = [
        {
            "name": f"{alert} from {list(overrides)[:1]}",
            "interval": f"{STEP_MINUTES}m",
            "input_series": [
                {"series": series, "values": values}
                for series, values in (HEALTHY_SERIES | overrides).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": f"{DURATION_HOURS}h",
                    "exp_samples": [{"labels": f'{{alertname="Afterword{alert}"}}', "value": 1}]
                    * bool(alert),
                }
            ],
        }
        for alert, overrides in SCENARIOS
    ]
    suite = {"rule_files": [str(rules)], "evaluation_interval": "15m", "tests": tests}
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(suite))
    run_tool("promtool", "test", "rules", tmp_path / "suite.yaml")
