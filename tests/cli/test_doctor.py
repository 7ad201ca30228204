"""`afterword doctor`, run in the test's process against Pub/Sub resources that `afterword setup` created."""

from uuid import uuid4

import pytest
from typer.testing import CliRunner

from afterword.cli.app import app
from afterword.errors import AfterwordError
from tests.support.anthropic_server import build_error_response, build_message_response


@pytest.fixture
def project(monkeypatch, tmp_path, anthropic_server):
    """Configure and set up a healthy deployment, and return its `projects/<id>` prefix.

    Request it after `pubsub` or `fake`, which set the address of Pub/Sub.
    """
    project_id = f"p-{uuid4().hex[:8]}"
    settings = {
        "PROJECT": project_id,
        "TRACES_SUBSCRIPTION": "traces",
        "OUTCOMES_SUBSCRIPTION": "outcomes",
        "STATE_DIR": tmp_path / "state",
        "SETTLE_S": 30,
        "JUDGE_PROVIDER": "anthropic",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AFTERWORD_{name}", str(value))
    assert CliRunner().invoke(app, ["setup"], catch_exceptions=False).exit_code == 0
    return f"projects/{project_id}"


def list_problems(output):
    """Return the warnings and failures in `output`, except the one about this machine's free disk space."""
    return [line for line in output.splitlines() if not line.startswith("ok") and "are free" not in line]


def run_doctor():
    """Run `afterword doctor`, and return its exit code and its warnings and failures."""
    result = CliRunner().invoke(app, ["doctor"])
    if not isinstance(result.exception, AfterwordError | None):
        raise result.exception
    return result.exit_code, list_problems(result.stdout)


def test_resources_from_setup_are_healthy_and_judge_is_called_once(
    pubsub, project, anthropic_server, tmp_path
):
    assert run_doctor() == (0, [])
    assert len(anthropic_server.requests) == 1
    assert not (tmp_path / "state").exists()


def test_doctor_does_not_disturb_running_service(fake, service, anthropic_server):
    service.settings |= {"settle_s": 30, "judge_provider": "anthropic"}
    service.run_successfully("setup")
    service.start()
    service.wait_until(lambda _: (service.members[0]["state_dir"] / "format.json").exists())
    assert list_problems(service.run_successfully("doctor")) == []
    service.stop()


def test_each_problem_is_reported_with_its_remedy(
    fake, client, project, anthropic_server, monkeypatch, tmp_path
):
    (tmp_path / "unrelated.txt").touch()
    monkeypatch.setenv("AFTERWORD_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("AFTERWORD_OUTCOMES_SUBSCRIPTION", "absent,misconfigured")
    fake.denied_resource_ids |= {"traces", "afterword-verdicts"}
    client.delete_subscription(f"{project}/subscriptions/afterword-aggregates")
    client.create_subscription(
        f"{project}/subscriptions/misconfigured",
        topic=f"{project}/topics/afterword-joined",
        ack_deadline_seconds=600,
        enable_message_ordering=True,
        expiration_policy={"ttl": {}},
    )
    anthropic_server.respond = lambda _: build_error_response(404)

    exit_code, problems = run_doctor()
    expected_fragments = [
        ("FAILED", "state", "a directory of its own"),
        ("FAILED", "traces", "grant roles/pubsub.subscriber"),
        ("FAILED", "absent", "afterword setup"),
        ("warning", "misconfigured", "create it again without them"),
        ("warning", "misconfigured", "never to expire"),
        ("warning", "misconfigured", "shorten its ack deadline"),
        ("warning", "misconfigured", "turn on message retention"),
        ("FAILED", "afterword-verdicts", "grant roles/pubsub.publisher"),
        ("FAILED", "afterword-aggregates", "give it a subscription"),
        ("FAILED", "judge", "AFTERWORD_JUDGE_MODEL"),
    ]
    assert exit_code == 1
    for problem, fragments in zip(problems, expected_fragments, strict=True):
        assert all(fragment in problem for fragment in fragments), problem


@pytest.mark.parametrize(
    ("response", "expected_text"),
    [
        (build_error_response(400, text="no structured output here"), "no structured output here"),
        (build_message_response("5"), "invalid"),
    ],
)
def test_judge_that_returns_no_score_fails(fake, project, anthropic_server, response, expected_text):
    anthropic_server.respond = lambda _: response
    exit_code, [problem] = run_doctor()
    assert exit_code == 1
    assert expected_text in problem


def test_unreachable_pubsub_is_reported_once_and_judge_is_still_checked(fake, project, monkeypatch):
    monkeypatch.setenv("PUBSUB_EMULATOR_HOST", "127.0.0.1:0")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    exit_code, [pubsub_problem, judge_problem] = run_doctor()
    assert exit_code == 1
    assert "cannot reach Pub/Sub" in pubsub_problem
    assert "ANTHROPIC_API_KEY is not set" in judge_problem


def test_missing_activation_subscription_fails_transport_check(fake, project, monkeypatch):
    monkeypatch.delenv("AFTERWORD_TRACES_SUBSCRIPTION")
    exit_code, [problem] = run_doctor()
    assert exit_code == 1
    assert problem.startswith("FAILED  Pub/Sub: there is nothing to read")
