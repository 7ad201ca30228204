"""The decorators that record calls of an agent function as turns, and calls of its tools within them."""

import inspect
from collections.abc import Callable
from typing import Any, Final, override

from afterword.capture._instrumentation import CallObserver, instrument_function
from afterword.capture._turn import Turn, active_turn, convert_to_text

_RESERVED_PARAMETERS: Final = ("self", "cls", "user_text", "session_id", "turn_id")


class _AgentCallObserver(CallObserver):
    """Ends `turn` when the agent call ends. The call's results are the default `final_text`."""

    turn: Turn

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self._chunks: list[str] = []

    @override
    def on_result(self, value: object) -> None:
        """Buffer `value` as a chunk of the answer, unless the agent has set `final_text`."""
        if self.turn.final_text is None:
            self._chunks.append(convert_to_text(value))

    @override
    def on_end(self, error: BaseException | None) -> None:
        """End the turn with `error`, using the buffered chunks if the agent has set no `final_text`."""
        if self.turn.final_text is None:
            self.turn.final_text = "".join(self._chunks)
        self.turn.end(error)


class _ToolCallObserver(CallObserver):
    """Records one call of the tool `tool_name` in the active turn, if there is one."""

    def __init__(self, tool_name: str) -> None:
        self._tool_name = tool_name
        self.turn = active_turn.get()
        if self.turn:
            self.turn.tool_call(tool_name, failed=False)

    @override
    def on_end(self, error: BaseException | None) -> None:
        """Record a tool error if `error` is an `Exception`. Cancellation is not a tool error."""
        if self.turn and isinstance(error, Exception):
            self.turn.tool_error(self._tool_name)


def tool[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` to record each call in the current turn, and an exception as a tool error."""
    tool_name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return instrument_function(function, lambda _args, _kwargs: _ToolCallObserver(tool_name))


def instrument_agent[**P, T](function: Callable[P, T], start_turn: Callable[..., Turn]) -> Callable[P, T]:
    """Wrap `function` so that each call runs in a new turn from `start_turn`.

    The turn's `user_text`, `session_id` and `turn_id` are the call's arguments of those names. If `function`
    has no `user_text` parameter, its first other parameter supplies the text.
    """
    parameters = inspect.signature(function).parameters
    index_by_name = {
        name: index
        for index, (name, parameter) in enumerate(parameters.items())
        if parameter.kind <= parameter.VAR_POSITIONAL
    }
    first_parameter = next((name for name in parameters if name not in _RESERVED_PARAMETERS), "")
    text_parameter = "user_text" if "user_text" in parameters else first_parameter

    def get_argument(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the value passed for the parameter `name`, by position or by keyword, or None."""
        index = index_by_name.get(name, len(args))
        return args[index] if index < len(args) else kwargs.get(name)

    def create_observer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallObserver:
        """Start the turn for a call with `args` and `kwargs`, and return the observer that ends it."""
        return _AgentCallObserver(
            start_turn(
                get_argument(text_parameter, args, kwargs),
                session_id=get_argument("session_id", args, kwargs),
                turn_id=get_argument("turn_id", args, kwargs),
            )
        )

    return instrument_function(function, create_observer)
