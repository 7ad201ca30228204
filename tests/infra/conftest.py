"""Fixtures that run the tools that `make check-infra` installs."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


@pytest.fixture
def tools_directory(monkeypatch, tmp_path):
    """Return the tools' directory, put them on the PATH, and hide the user's clusters and settings."""
    if not (ROOT / ".tools" / "installed").exists():
        pytest.skip("needs the tools that `make check-infra` installs")
    monkeypatch.setenv("PATH", f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("TF_CLI_CONFIG_FILE", raising=False)
    return ROOT / ".tools"


@pytest.fixture
def infra_directory():
    """Return the directory of the Terraform module, the chart and the alert rules."""
    return ROOT / "infra"


@pytest.fixture
def run_tool(tools_directory):
    """Return a function that runs a command, and asserts that its exit status matches `succeeds`."""

    def run(*command, succeeds=True, **options):
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def render_chart(run_tool, infra_directory):
    """Return a function that renders the chart with Helm's `flags` and the chart's `values`.

    It returns the manifests by kind and name suffix (`ConfigMap-files`), or stderr if `succeeds` is False.
    """

    def render(*flags, succeeds=True, **values):
        defaults = {
            "image": "afterword:test",
            "judgeKey": {"secretManager": "projects/p/secrets/s/versions/1"},
        }
        arguments = [
            infra_directory / "chart",
            "--namespace",
            "evals",
            "--values",
            "-",
            "--kube-version",
            "1.34",
        ]
        options = {"input": yaml.safe_dump(defaults | values), "succeeds": succeeds}
        result = run_tool("helm", "template", "afterword", *arguments, *flags, **options)
        if not succeeds:
            return result.stderr
        manifests = yaml.safe_load_all(result.stdout)
        return {
            manifest["kind"] + manifest["metadata"]["name"].removeprefix("afterword"): manifest
            for manifest in manifests
        }

    return render
