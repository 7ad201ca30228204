"""Runs local substitutes for Pub/Sub and Anthropic's API, so that no request leaves the machine."""

import os
from contextlib import closing, contextmanager
from unittest.mock import patch

from afterword.transports.pubsub.client import PubSubClient
from tests.support.anthropic_server import AnthropicServer
from tests.support.emulator import find_emulator_jar, run_emulator
from tests.support.service import Service

# The emulator keeps every message in memory.
_EMULATOR_HEAP_GB = 6
_EXTERNAL_VARIABLE_PREFIXES = "ANTHROPIC_", "OPENAI_", "GOOGLE_", "AFTERWORD_", "OTEL_"


def clear_external_environment():
    """Delete the environment variables that hold credentials, endpoints, proxies or Afterword's settings."""
    for name in list(os.environ):
        if name.startswith(_EXTERNAL_VARIABLE_PREFIXES) or "PROXY" in name.upper():
            del os.environ[name]


@contextmanager
def create_emulated_service(directory):
    """Start a Pub/Sub emulator, and yield an unstarted `Service` on it with its state in `directory`."""
    if not (jar_path := find_emulator_jar()):
        raise RuntimeError("install Java and Google's Pub/Sub emulator, or set PUBSUB_EMULATOR_JAR")
    with (
        run_emulator(jar_path, _EMULATOR_HEAP_GB) as address,
        patch.dict(os.environ, PUBSUB_EMULATOR_HOST=address),
        closing(PubSubClient()) as client,
        closing(Service(client, "bench", directory)) as service,
    ):
        yield service


@contextmanager
def run_anthropic_server():
    """Yield a local `AnthropicServer`, with the environment pointing Anthropic's SDK at it."""
    with (
        closing(AnthropicServer()) as server,
        patch.dict(os.environ, ANTHROPIC_BASE_URL=server.url, ANTHROPIC_API_KEY="dummy"),
    ):
        yield server
