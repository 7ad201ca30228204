"""Runs the shell commands of docs/deploying.md, with stubs for `helm` and `kubectl`."""

import re
import subprocess
from pathlib import Path

import pytest

DEPLOYING_PAGE = (Path(__file__).parents[2] / "docs" / "deploying.md").read_text()
SHELL_STUBS = """
PROJECT=p IMAGE=afterword:test
call() { echo "$*"; [ $((++calls)) != $FAILING ]; }
helm() { call helm "$@"; }
kubectl() { call kubectl "$@"; }
"""
CALLS_BEFORE_RESTART = 9


def find_shell_block(substring):
    """Return the page's only shell code block that contains `substring`."""
    [block] = [
        block for block in re.findall(r"```sh\n(.*?)```", DEPLOYING_PAGE, re.DOTALL) if substring in block
    ]
    assert "gcloud" not in block, "gcloud has no stub"
    return block


def run_rescale_recipe(directory, failing_call=0):
    """Rescale from two pods to three, and return the stubs' calls. Call number `failing_call` fails."""
    recipe = find_shell_block("on_pods()").replace("FROM=1 TO=2", "FROM=2 TO=3")
    script = f"FAILING={failing_call}{SHELL_STUBS}{find_shell_block('deploy()')}{recipe}"
    result = subprocess.run(["bash", "-c", script], cwd=directory, capture_output=True, text=True)
    assert (bool(result.returncode), result.stderr) == (bool(failing_call), "")
    return result.stdout.splitlines()


def test_rescale_restores_every_pod_and_later_deploys_use_the_restored_state(render_chart, tmp_path):
    calls = run_rescale_recipe(tmp_path)
    pod_commands = re.findall(r"exec afterword-(\d) -- afterword (\w+)", "\n".join(calls))
    assert pod_commands == [(pod_index, "savepoint") for pod_index in "01"] + [
        (pod_index, "restore") for pod_index in "012"
    ]
    assert calls[CALLS_BEFORE_RESTART].endswith("-f state.yaml")

    [restored_directory] = re.findall(r"state\.directory=(\S+)", "\n".join(calls))
    manifests = render_chart("-f", tmp_path / "values.yaml", "-f", tmp_path / "state.yaml")
    assert manifests["StatefulSet"]["spec"]["replicas"] == 3
    assert manifests["ConfigMap"]["data"]["AFTERWORD_STATE_DIR"] == f"/var/lib/afterword/{restored_directory}"


@pytest.mark.parametrize("failing_call", range(1, CALLS_BEFORE_RESTART + 1))
def test_rescale_stops_at_a_failed_call_and_keeps_the_original_state(tmp_path, failing_call):
    assert len(run_rescale_recipe(tmp_path, failing_call)) == failing_call
    assert (tmp_path / "state.yaml").read_text() == ""
