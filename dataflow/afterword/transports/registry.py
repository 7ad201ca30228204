"""The message brokers that the service can use. A subscription's URL scheme selects one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pkgutil import resolve_name
from typing import Final, Protocol

from afterword.config.settings import Settings
from afterword.errors import AfterwordError
from afterword.ingestion.registry import ACTIVATION_FORMATS
from afterword.transports.base import Sink
from afterword.transports.subscriptions import InputSubscription, Subscriber

_TRANSPORTS: Final = {"pubsub": "afterword.transports.pubsub.transport:PubSubTransport"}
"""By scheme, a class that is called with the settings and the subscriptions of that scheme."""

DEFAULT_SCHEME: Final = "pubsub"
"""For subscriptions that name no scheme, and for the output streams."""

DEFAULT_TRANSPORT_NAME: Final = "Pub/Sub"
"""The name under which `doctor` reports a failure of `open_transports`."""

type HealthCheck = Callable[[], Iterable[str]]
"""Returns warnings, and raises `AfterwordError` for what would stop the service or lose data."""


class Transport(Protocol):
    """A connection to one message broker. Closing it closes its subscribers and its sink."""

    def open_subscribers(self) -> dict[InputSubscription, Subscriber]:
        """Return an unstarted subscriber for each of its subscriptions, keyed with the full name."""

    def list_health_checks(self) -> dict[str, HealthCheck]:
        """Return the checks that `doctor` runs, by the name of the resource that each inspects."""

    def close(self) -> None:
        """Send the pending acknowledgements, and release the connection."""


class OutputTransport(Transport, Protocol):
    """The transport that also carries the output streams. Its subscribers include the one for re-drives."""

    def open_sink(self) -> Sink:
        """Return the sink of the output streams. Raises `AfterwordError` if one of them is missing."""


def group_subscriptions_by_scheme(settings: Settings) -> dict[str, list[InputSubscription]]:
    """Return the input subscriptions as `settings` names them. Raises if none of them has activations."""
    configured = settings.get_subscriptions()
    if not any(configured[input_format.name] for input_format in ACTIVATION_FORMATS):
        *others, last = (
            f"AFTERWORD_{input_format.name.upper()}_SUBSCRIPTION" for input_format in ACTIVATION_FORMATS
        )
        raise AfterwordError(f"there is nothing to read: set {', '.join(others)} or {last}")
    by_scheme = defaultdict(list)
    for format_name, releases_by_name in configured.items():
        for name, release in releases_by_name.items():
            scheme = name.partition("://")[0] if "://" in name else DEFAULT_SCHEME
            by_scheme[scheme].append(InputSubscription(format_name, name, release))
    return by_scheme


@contextmanager
def open_transports(settings: Settings) -> Iterator[tuple[OutputTransport, list[Transport]]]:
    """Connect to the brokers that `settings` names. Yields the output's transport, and all of them."""
    subscriptions = group_subscriptions_by_scheme(settings)
    with ExitStack() as stack:
        transports = {
            scheme: stack.enter_context(closing(resolve_name(factory)(settings, subscriptions[scheme])))
            for scheme, factory in _TRANSPORTS.items()
            if scheme == DEFAULT_SCHEME or scheme in subscriptions
        }
        yield transports[DEFAULT_SCHEME], list(transports.values())
