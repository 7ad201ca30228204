import random

import pytest

from afterword.judge.provider import JudgeSettings
from tests.simulation.clock import SimulatedClock
from tests.simulation.event_loop import SimulatedEventLoop


@pytest.fixture
def loop():
    """An event loop on simulated time. The jitter of retry delays is seeded."""
    random.seed(0)
    return SimulatedEventLoop(SimulatedClock())


@pytest.fixture(scope="session")
def anthropic_settings():
    return JudgeSettings(provider="anthropic", model="claude-haiku-5-5")
