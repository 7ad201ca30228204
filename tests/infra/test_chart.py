"""Validates the chart against a real kube-apiserver, and runs its pods as local processes."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from afterword.clock import now_ms
from afterword.demo.traffic import SyntheticTraffic
from tests.support.command import run_replay
from tests.support.emulator import find_free_port
from tests.support.rows import get_final_aggregates, to_multiset
from tests.support.telemetry import fetch_endpoint, scrape_samples
from tests.support.waiting import wait_until


def build_stub_crd(group, kind):
    """Return a CustomResourceDefinition that accepts any object of the GKE-specific `kind`."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture
def kubectl(run_tool, tmp_path):
    """Start etcd and kube-apiserver on loopback, and yield a function that runs kubectl against them."""
    etcd_url = f"http://127.0.0.1:{find_free_port()}"
    etcd_peer_url = f"http://127.0.0.1:{find_free_port()}"
    port = find_free_port()
    run_tool("openssl", "genrsa", "-out", "key", "2048", cwd=tmp_path)
    (tmp_path / "tokens").write_text("dummy,admin,1,system:masters\n")
    server_commands = [
        f"etcd --listen-client-urls {etcd_url} --advertise-client-urls {etcd_url}"
        f" --listen-peer-urls {etcd_peer_url}",
        f"kube-apiserver --etcd-servers {etcd_url} --bind-address 127.0.0.1 --advertise-address 127.0.0.1"
        f" --secure-port {port} --cert-dir certs --endpoint-reconciler-type none --token-auth-file tokens"
        " --service-account-key-file key --service-account-signing-key-file key"
        " --service-account-issuer https://localhost --service-cluster-ip-range 10.96.0.0/24",
    ]
    command = f"kubectl -s https://127.0.0.1:{port} --certificate-authority certs/apiserver.crt --token dummy"

    def run_kubectl(arguments, manifests=()):
        return subprocess.run(
            f"{command} {arguments}".split(),
            input=yaml.safe_dump_all(manifests),
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    with ExitStack() as stack:
        for server_command in server_commands:
            process = stack.enter_context(subprocess.Popen(server_command.split(), cwd=tmp_path))
            stack.callback(process.kill)
        wait_until(lambda: run_kubectl("get --raw /readyz").stdout == "ok", 120, pause_s=0.5)
        yield run_kubectl


def test_chart_passes_helm_lint(run_tool, infra_directory):
    values = "image=afterword:test,judgeKey.secretName=key"
    run_tool("helm", "lint", "--strict", "--kube-version", "1.34", "--set", values, infra_directory / "chart")


def test_api_server_accepts_every_variant_under_restricted_pod_security(render_chart, kubectl):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "evals", "labels": labels}}
    kinds = {
        "monitoring.googleapis.com": "PodMonitoring",
        "secrets-store.csi.x-k8s.io": "SecretProviderClass",
    }
    kubectl("apply -f -", [namespace, *map(build_stub_crd, kinds, kinds.values())]).check_returncode()
    kubectl("wait --for condition=established crd --all").check_returncode()

    offline = {"judgeKey": {}, "env": {"AFTERWORD_JUDGE_PROVIDER": "offline"}, "podMonitoring": False}
    large = {"replicas": 16, "judgeKey": {"secretName": "key"}, "files": {"afterword.toml": ""}}
    for values in ({}, large, {"paused": True}, offline, {"console": {"tokenSecret": "token"}}):
        result = kubectl("apply --dry-run=server --validate=strict -f -", render_chart(**values).values())
        assert (result.returncode, result.stderr) == (0, "")

    privileged = render_chart()["StatefulSet"]
    del privileged["spec"]["template"]["spec"]["securityContext"]
    assert "would violate PodSecurity" in kubectl("apply --dry-run=server -f -", [privileged]).stderr


def test_network_policy_limits_the_cluster_port_to_service_pods(render_chart):
    manifests = render_chart(replicas=2)
    pod_selector = {"matchLabels": manifests["StatefulSet"]["spec"]["template"]["metadata"]["labels"]}
    port = int(manifests["ConfigMap"]["data"]["AFTERWORD_PEERS"].rpartition(":")[2])
    policy = manifests["NetworkPolicy"]["spec"]
    assert policy["podSelector"] == pod_selector
    assert [
        rule["from"] for rule in policy["ingress"] if port in [entry["port"] for entry in rule["ports"]]
    ] == [[{"podSelector": pod_selector}]]


def test_env_values_are_rendered_without_reformatting(render_chart):
    env = {"AFTERWORD_DEADLINE_S": 2592000, "AFTERWORD_JUDGE_SAMPLE_RATE": 0, "AFTERWORD_AGENT_ID": 'a: "b'}
    assert (
        render_chart(env=env)["ConfigMap"]["data"].items()
        >= {name: str(value) for name, value in env.items()}.items()
    )


def test_files_are_mounted_unchanged_and_afterword_config_is_set(render_chart, tmp_path):
    files = {"afterword.toml": 'a = "{{ é }}"\n\n', "checks.py": '  """\n---\n\t<\\n> 🙂"""', "a.json": "{}"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    paths_by_escaped_name = {name.replace(".", r"\."): tmp_path / name for name in files}
    manifests = render_chart(
        *(f"--set-file=files.{key}={path}" for key, path in paths_by_escaped_name.items())
    )
    assert manifests["ConfigMap-files"]["data"] == files

    pod = manifests["StatefulSet"]["spec"]["template"]["spec"]
    config = Path(manifests["ConfigMap"]["data"]["AFTERWORD_CONFIG"])
    assert config.name == "afterword.toml"
    assert {"name": "files", "configMap": {"name": "afterword-files"}} in pod["volumes"]
    mount = {"name": "files", "mountPath": str(config.parent), "readOnly": True}
    assert mount in pod["containers"][0]["volumeMounts"]


def test_non_config_file_change_restarts_pods_without_setting_afterword_config(render_chart):
    before, after = (render_chart(files={"checks.py": text}) for text in ("a = 1", "a = 2"))
    assert before["StatefulSet"]["spec"]["template"] != after["StatefulSet"]["spec"]["template"]
    assert "AFTERWORD_CONFIG" not in after["ConfigMap"]["data"]


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"image": ""}, "set image"),
        ({"replicas": 17}, "replicas"),
        ({"replicaCount": 2}, "replicaCount"),
        ({"judgeKey": {}}, "set judgeKey"),
        ({"env": {"ANTHROPIC_API_KEY": "dummy"}}, "env is not secret"),
        ({"env": {"AFTERWORD_CONSOLE_TOKEN": "dummy"}}, "console.tokenSecret"),
        ({"env": {"AFTERWORD_STATE_DIR": "/tmp"}}, "set by the chart"),
        ({"files": {"schemas/a.json": "{}"}}, "schemas/a.json"),
        ({"files": {"afterword": {"toml": "the dot was not escaped"}}}, "files/afterword"),
    ],
)
def test_invalid_value_is_named_in_the_error(render_chart, values, expected_message):
    assert expected_message in render_chart(succeeds=False, **values)


def build_pod_settings(manifests, directory):
    """Yield each pod's settings, with hosts mapped to loopback and mounts to paths under `directory`."""
    [container] = manifests["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    assert container["envFrom"] == [{"configMapRef": {"name": manifests["ConfigMap"]["metadata"]["name"]}}]
    [index_variable] = container["env"]
    assert "pod-index" in index_variable["valueFrom"]["fieldRef"]["fieldPath"]
    local_ports = {entry["containerPort"]: find_free_port() for entry in container["ports"]}

    for index in range(manifests["StatefulSet"]["spec"]["replicas"]):
        text = json.dumps(manifests["ConfigMap"]["data"] | {index_variable["name"]: str(index)})
        text = re.sub(
            r"afterword-(\d)\.afterword\.evals\.svc\.cluster\.local",
            lambda host: f"127.0.0.{int(host[1]) + 1}",
            text,
        ).replace("0.0.0.0", f"127.0.0.{index + 1}")
        for port, local_port in local_ports.items():
            text = text.replace(f":{port}", f":{local_port}")
        for mount in container["volumeMounts"]:
            (mount_directory := directory / f"pod-{index}" / mount["name"]).mkdir(parents=True)
            text = text.replace(mount["mountPath"], str(mount_directory))
        (directory / f"pod-{index}" / "judge-key" / "api-key").write_text("dummy\n")
        yield {name.removeprefix("AFTERWORD_").lower(): value for name, value in json.loads(text).items()}


def test_two_pods_match_replay_and_export_every_series_in_the_alert_rules(
    emulator, anthropic_server, service, render_chart, run_tool, infra_directory, tmp_path, monkeypatch
):
    files = {name: tmp_path / f"{name}.jsonl" for name in ("traces", "outcomes")}
    SyntheticTraffic(300, now_ms() - 6 * 3_600_000, 3_600_000, anomaly_rate=0.02).write_files(*files.values())
    expected, _ = run_replay(files, tmp_path / "out", deadline_s=3600, judge_provider="anthropic")
    service.set_up(judge_provider="anthropic", settle_s=3).publish_files(files)

    manifests = render_chart(
        replicas=2, env={f"AFTERWORD_{name.upper()}": value for name, value in service.settings.items()}
    )
    [container] = manifests["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    program, *arguments = container["command"]
    assert arguments == ["run"]
    service.program = [Path(sys.executable).with_name(program)]
    service.members = list(build_pod_settings(manifests, tmp_path))
    assert all(member.keys() >= service.settings.keys() for member in service.members)
    service.start()

    expected_aggregates = get_final_aggregates(expected["aggregates"])
    rows = service.wait_until(lambda rows: get_final_aggregates(rows["aggregates"]) == expected_aggregates)
    rules = (infra_directory / "alerts" / "rules.yaml").read_text()
    selectors = set(re.findall(r"(afterword_\w+)\{job=\"afterword\"(.*?)\}", rules))
    assert {name for name, _ in selectors} == set(re.findall(r"afterword_\w+", rules))
    for member in service.members:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert fetch_endpoint(member, container[probe]["httpGet"]["path"])[0] == 200
        exported_samples = scrape_samples(member)
        for name, matchers in selectors:
            series = [sample.labels for sample in exported_samples if sample.name == name]
            assert series, name
            for label, pattern in re.findall(r'(\w+)[=!]~?"(.*?)"', matchers):
                for value in pattern.split("|"):
                    assert any(re.fullmatch(value, labels[label]) for labels in series), (name, value)
        run_tool("promtool", "check", "metrics", input=fetch_endpoint(member, "/metrics")[1])

    service.stop()
    rows = service.read_rows()
    for stream in ("joined", "no_outcome", "orphaned_outcomes", "verdicts"):
        assert to_multiset(rows[stream]) == to_multiset(expected[stream])
    # Bytewax prints non-JSON lines while it waits for a peer to connect.
    lines = [line for line in service.read_log().splitlines() if not re.match(r"worker \d+:", line)]
    assert {json.loads(line)["severity"] for line in lines} <= {"INFO", "WARNING"}
