"""Joins captured turns with outcomes through `afterword replay`."""

import json
import time

from tests.support.command import run_replay

# The second pattern matches part of every random id, UUID and hash.
PATTERNS = {"employee": r"EMP-\d+", "hex": r"[0-9a-f]{8}"}


def replay_with_outcomes(turns_path, turn_ids_by_label, service_patterns):
    """Replay `turns_path` with one outcome for each label, under a config that redacts `service_patterns`.

    Return the `session_id` of the turn that each label joined. Assert that every record joined, and that no
    output contains an employee id.
    """
    directory = turns_path.parent
    outcomes_path, config_path = directory / "outcomes.jsonl", directory / "afterword.toml"
    now_ms = round(time.time() * 1000)
    outcomes = [
        {"turn_id": turn_id, "scenario": "review", "label": label, "event_time_ms": now_ms}
        for label, turn_id in turn_ids_by_label.items()
    ]
    outcomes_path.write_text("".join(json.dumps(outcome) + "\n" for outcome in outcomes))
    config_path.write_text(
        "[redact]\n" + "".join(f"{name} = '{pattern}'\n" for name, pattern in service_patterns.items())
    )
    rows, _ = run_replay(
        {"turns": turns_path, "outcomes": outcomes_path}, directory / "out", config=config_path
    )
    assert rows["dead_letters"] == rows["orphaned_outcomes"] == rows["no_outcome"] == []
    assert "EMP-" not in json.dumps(rows)
    return {row["outcome_label"]: row["session_id"] for row in rows["joined"]}
