"""Tests the chart's console manifests. test_chart.py validates them against a real API server."""

import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

from tests.support.command import build_environment
from tests.support.emulator import find_free_port

CONSOLE_VALUES = {"tokenSecret": "token"}


def test_console_is_not_rendered_without_a_token_secret(render_chart):
    assert not [name for name in render_chart() if name.endswith(("-console", "-harvest"))]


def test_network_policy_denies_the_console_the_cluster_port(render_chart):
    manifests = render_chart(console=CONSOLE_VALUES)
    labels = manifests["Deployment-console"]["spec"]["template"]["metadata"]["labels"]
    assert manifests["Service-console"]["spec"]["selector"] == labels
    assert not manifests["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"].items() <= labels.items()


def test_rendered_console_and_harvest_commands_share_one_database(fake, service, render_chart, tmp_path):
    service.run_successfully("setup", "--console")
    manifests = render_chart(console=CONSOLE_VALUES, env={"AFTERWORD_PROJECT": service.settings["project"]})
    pod = manifests["Deployment-console"]["spec"]["template"]["spec"]
    job = manifests["CronJob-harvest"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    assert pod["volumes"] == job["volumes"]
    address = f"127.0.0.1:{find_free_port()}"

    def build_local_command(pod_spec):
        """Return the command of `pod_spec`, with a local mount path and address."""
        [container] = pod_spec["containers"]
        substitutions = {container["volumeMounts"][0]["mountPath"]: tmp_path, "0.0.0.0:8470": address}
        program, *arguments = container["command"]
        return [
            Path(sys.executable).with_name(program),
            *(substitutions.get(argument, argument) for argument in arguments),
        ]

    env = build_environment(console_token="a" * 16) | manifests["ConfigMap"]["data"]
    with subprocess.Popen(build_local_command(pod), env=env, stdout=subprocess.PIPE) as console:
        try:
            assert console.stdout.readline()
            auth_headers = {"Authorization": "Basic OmFhYWFhYWFhYWFhYWFhYWE="}
            with urlopen(Request(f"http://{address}/", headers=auth_headers)) as response:
                assert b"Nothing is scored yet" in response.read()
            subprocess.run(build_local_command(job), check=True)
        finally:
            console.terminate()
