"""Command-line options, markers and fixtures that all tests share."""

import os
from contextlib import closing
from pathlib import Path
from uuid import uuid4

import pytest
from hypothesis import Phase, settings

from afterword.state.database import RocksDatabase
from afterword.transports.pubsub.client import PubSubClient
from tests.support.anthropic_server import AnthropicServer
from tests.support.emulator import find_emulator_jar, run_emulator
from tests.support.fake_pubsub import FakePubSub
from tests.support.service import Service

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("seeded")

# These fixtures start service processes, the Pub/Sub emulator and Chromium, respectively.
_INTEGRATION_FIXTURES = {"service", "emulator", "page"}
_SCRUBBED_ENV_PREFIXES = ("AFTERWORD_", "ANTHROPIC_", "GOOGLE_", "OPENAI_", "OTEL_")


def pytest_addoption(parser):
    """Add the options that `make faults` passes."""
    parser.addoption("--long", action="store_true", help="also run the tests marked `long`")
    parser.addoption("--seed", type=int, default=0, help="random seed of the fault and simulation tests")


@pytest.hookimpl(tryfirst=True)  # `-m` must see the markers that this hook adds.
def pytest_collection_modifyitems(config, items):
    """Mark the integration tests, deselect `long` tests without `--long`, and sort slow tests first."""
    for item in items:
        if _uses_integration_fixture(item):
            item.add_marker(pytest.mark.integration)
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    # A slow test that starts last would leave the other workers idle.
    items.sort(key=lambda item: "service" not in item.fixturenames)


def _uses_integration_fixture(item):
    """Return True if the test `item` requests an integration fixture, directly or through `pubsub`."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    fixture_names = set(item.fixturenames) - parameters.keys()
    return parameters.get("pubsub") == "emulator" or not _INTEGRATION_FIXTURES.isdisjoint(fixture_names)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, report a skipped test as failed."""
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """In CI, report a module that is skipped during collection as failed."""
    return _fail_if_skipped_in_ci((yield))


def _fail_if_skipped_in_ci(report):
    """Return `report`, with a skip changed to a failure if the environment variable `CI` is set."""
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch):
    """Remove inherited credentials and settings, and point every API client at a closed loopback port.

    Child processes inherit the result.
    """
    for name in list(os.environ):
        if name.upper().startswith(_SCRUBBED_ENV_PREFIXES) or "PROXY" in name.upper():
            monkeypatch.delenv(name)
    monkeypatch.setenv("PUBSUB_EMULATOR_HOST", "127.0.0.1:0")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:0")
    monkeypatch.setenv("ANTHROPIC_VERTEX_BASE_URL", "http://127.0.0.1:0")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:0")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", "http://127.0.0.1:0")


@pytest.fixture
def recorded():
    """Return the directory of recorded beam-agents traces, their outcomes and the expected rows."""
    path = Path(__file__).parents[2] / "shared" / "data" / "beam-agents"
    if not path.is_dir():
        pytest.skip("the recorded beam-agents data is not beside this checkout")
    return path


@pytest.fixture
def database(tmp_path):
    """Yield an empty state database."""
    with closing(RocksDatabase(tmp_path / "db")) as database:
        yield database


@pytest.fixture
def anthropic_server(monkeypatch):
    """Yield a fake Anthropic API server, and point the SDK at it with a dummy key."""
    with closing(AnthropicServer()) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
        yield server


@pytest.fixture(scope="session")
def _emulator_host():
    """Start one Pub/Sub emulator for this worker's session, and yield its `host:port`."""
    if not (jar := find_emulator_jar()):
        pytest.skip("needs Java and Google's Pub/Sub emulator: install them, or set PUBSUB_EMULATOR_JAR")
    with run_emulator(jar) as host:
        yield host


@pytest.fixture
def emulator(_emulator_host, monkeypatch):
    """Point Pub/Sub clients at Google's emulator."""
    monkeypatch.setenv("PUBSUB_EMULATOR_HOST", _emulator_host)


@pytest.fixture
def fake(monkeypatch):
    """Yield an in-process fake Pub/Sub server, and point Pub/Sub clients at it."""
    with closing(FakePubSub()) as fake:
        monkeypatch.setenv("PUBSUB_EMULATOR_HOST", fake.host)
        yield fake


@pytest.fixture(params=["emulator", "fake"])
def pubsub(request):
    """Run the test twice: against the emulator (an integration test) and against the fake."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def client():
    """Yield a Pub/Sub client. Request it after `pubsub`, `emulator` or `fake`, which set its address."""
    with closing(PubSubClient()) as client:
        yield client


@pytest.fixture
def service(client, tmp_path):
    """Yield a harness that runs `afterword run` in subprocesses, in a Pub/Sub project of its own."""
    with closing(Service(client, f"p-{uuid4().hex[:8]}", tmp_path)) as service:
        yield service
