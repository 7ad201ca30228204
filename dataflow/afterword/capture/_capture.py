"""The entry point of capture, which an agent configures once at start-up."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from afterword.capture._decorators import instrument_agent
from afterword.capture._message import TurnEncoder
from afterword.capture._outbox import FLUSH_TIMEOUT_S, Counts, Destination, FileDestination, Outbox
from afterword.capture._turn import Turn, convert_to_text
from afterword.capture._versions import hash_text, hash_tools
from afterword.model.activation import Versions
from afterword.redaction import Redactor


class Capture:
    """Records an agent's turns, and publishes them to the Pub/Sub `topic` or appends them to `file`.

    `instruction` is the system prompt, and `tools` are functions or definitions: only their hashes are
    published. `patterns` maps a name to an RE2 pattern to redact in addition to the built-in ones.

    The constructor raises `ValueError` for an invalid argument. After that no method raises, and only
    `flush` and `close` block.
    """

    def __init__(
        self,
        *,
        topic: str | None = None,
        file: str | os.PathLike[str] | None = None,
        release: str = "",
        slice: str = "",
        code: str = "",
        instruction: str = "",
        model: str = "",
        tools: Iterable[object] = (),
        patterns: Mapping[str, str] = {},
    ) -> None:
        self._default_slice = slice
        self._versions = Versions(
            code=code, instruction=hash_text(instruction), model=model, tools=hash_tools(tools)
        )
        self._encoder = TurnEncoder(release, Redactor(patterns))
        self._outbox = Outbox(self._encoder.encode_turn, _build_destination_factory(topic, file))

    def turn(
        self,
        user_text: object = "",
        *,
        session_id: str | None = None,
        turn_id: str | None = None,
        slice: str | None = None,
    ) -> Turn:
        """Start a turn and return it. A `with` or `async with` block ends it, as does `Turn.end`."""
        slice = self._default_slice if slice is None else slice
        return Turn(self._outbox, self._encoder, user_text, session_id, turn_id, slice, self._versions)

    def agent[**P, T](self, function: Callable[P, T]) -> Callable[P, T]:
        """Decorate `function` to record each call as a turn, whose answer is what it returns or yields."""
        return instrument_agent(function, self.turn)

    def get_published_id(self, identifier: object) -> str:
        """Return the id that is published when `identifier` is passed as a `turn_id` or a `session_id`.

        For a `turn_id` this equals `Turn.id`, so code that no longer has the turn can build its outcome.
        """
        return self._encoder.get_published_id(convert_to_text(identifier))

    @property
    def counts(self) -> Counts:
        """The number of ended turns in each delivery state."""
        return self._outbox.get_counts()

    def flush(self, timeout_s: float = FLUSH_TIMEOUT_S) -> bool:
        """Block until no turn is pending, and return True. Return False if `timeout_s` elapses first."""
        return self._outbox.flush(timeout_s)

    def close(self, timeout_s: float = FLUSH_TIMEOUT_S) -> None:
        """Flush for up to `timeout_s`, then stop sending. Turns that end afterwards are dropped."""
        self._outbox.close(timeout_s)


def _build_destination_factory(
    topic: str | None, file: str | os.PathLike[str] | None
) -> Callable[[], Destination]:
    """Return a function that opens the destination. Raise `ValueError` unless exactly one argument is set."""
    if topic and not file:
        # Google's client is slow to import. Importing it here spares both file users and the first turn.
        from afterword.capture._topic import TopicDestination, validate_topic_name

        validate_topic_name(topic)
        return partial(TopicDestination, topic)
    if file and not topic:
        destination = FileDestination(file)
        return lambda: destination
    raise ValueError("Capture needs either a topic or a file: pass exactly one of `topic` and `file`")
