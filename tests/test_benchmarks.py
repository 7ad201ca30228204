"""Tests the command line of the benchmarks."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.integration
def test_report_has_the_selected_cases_and_only_the_targets_that_they_measure():
    command = [sys.executable, "-m", "benchmarks", "session", "--scale", "0.02"]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    assert "| One huge session | 2 / 100 / 1k turns |" in process.stdout
    [case_row] = [line for line in process.stdout.splitlines() if line.startswith("| One huge session |")]
    state_mb_cell = case_row.split("|")[6]
    assert state_mb_cell.strip(), "the benchmark did not find the replay's state directory"
    results = re.findall(r"\| \**(Met|Missed|Not measured)\** \|", process.stdout)
    assert [result != "Not measured" for result in results] == [False, False, False, False, True, False]
