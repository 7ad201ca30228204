"""Calls the agent under test in a subprocess, because only a process can be terminated when it hangs."""

import asyncio
import inspect
import json
import multiprocessing
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Final

from msgspec import Struct

from afterword.errors import AfterwordError

_MIN_LOAD_TIMEOUT_S: Final = 120
_EXIT_TIMEOUT_S: Final = 5


class AgentResponse(Struct, frozen=True):
    """The return value and the duration of a successful call of the agent."""

    turn_fields: dict[str, Any]
    """Fields of a turn record, not yet validated or redacted."""
    latency_ms: int


class AgentFailure(Struct, frozen=True):
    """A call of the agent that raised, timed out, exited or returned an unsupported value."""

    reason: str
    """Completes the sentence "the agent ...". It is not yet redacted."""


class AgentProcess:
    """A subprocess that serves all calls of the agent, and is restarted only after it hangs or exits."""

    def __init__(self, callable_name: str, timeout_s: float) -> None:
        """Start the subprocess and import `callable_name` in it. Raises `AfterwordError` if that fails."""
        self._callable_name = callable_name
        self._timeout_s = timeout_s
        self._start_process()

    def call_agent(self, user_text: str) -> AgentResponse | AgentFailure:
        """Return the agent's response to `user_text`. Blocks for up to `timeout_s`, plus any restart."""
        if self._connection.closed:
            self._start_process()
        with suppress(ConnectionError):  # `_receive_result` reports that the subprocess has exited.
            self._connection.send(user_text)
        return self._receive_result(self._timeout_s)

    def close(self, exit_timeout_s: float = _EXIT_TIMEOUT_S) -> None:
        """Ask the subprocess to exit, and kill it if it is still running after `exit_timeout_s`."""
        self._connection.close()
        self._process.join(exit_timeout_s)
        self._process.kill()
        self._process.join()

    def _start_process(self) -> None:
        """Spawn the subprocess and wait until it has loaded the agent, or raise `AfterwordError`."""
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_calls, args=(self._callable_name, child_connection))
        self._process.start()
        child_connection.close()
        load_result = self._receive_result(max(_MIN_LOAD_TIMEOUT_S, self._timeout_s))
        if isinstance(load_result, AgentFailure):
            self.close()
            raise AfterwordError(f"--agent {self._callable_name} failed to load: it {load_result.reason}")

    def _receive_result(self, timeout_s: float) -> AgentResponse | AgentFailure:
        """Return the subprocess's next result, or kill it and return a failure after `timeout_s`."""
        try:
            if self._connection.poll(timeout_s):
                result: AgentResponse | AgentFailure = self._connection.recv()
                return result
        except (EOFError, ConnectionError):
            self.close()
            return AgentFailure(f"ended its process, with the code {self._process.exitcode}")
        except KeyboardInterrupt:
            self.close(exit_timeout_s=0)
            raise
        self.close(exit_timeout_s=0)
        return AgentFailure(f"gave no answer within {timeout_s:g} s")


def _serve_calls(callable_name: str, connection: Connection) -> None:
    """Load the agent, then call it with each text from `connection` and send the result back.

    This is the subprocess's main function. Its first message reports whether the agent was loaded.
    """
    # The parent kills this process on SIGINT. The default handler would print a second traceback.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.path.insert(0, str(Path.cwd()))
    try:
        agent = resolve_name(callable_name)
        inspect.signature(agent).bind("")
    except Exception as error:
        connection.send(_describe_exception(error))
        return
    connection.send(AgentResponse({}, 0))
    # All calls share one event loop, because an async client stays bound to the loop of its first call.
    with asyncio.Runner() as runner, suppress(EOFError, ConnectionError):
        while True:
            connection.send(_invoke_agent(agent, connection.recv(), runner))


def _invoke_agent(
    agent: Callable[[str], object], user_text: str, runner: asyncio.Runner
) -> AgentResponse | AgentFailure:
    """Call `agent` with `user_text`, on `runner` if it is async, and return its response or failure."""
    start_s = time.monotonic()
    try:
        answer = agent(user_text)
        if inspect.isawaitable(answer):
            answer = runner.run(_await_result(answer))
        if answer is None or isinstance(answer, str):
            answer = {"final_text": answer}
        if not isinstance(answer, Mapping):
            return AgentFailure(f"returned a {type(answer).__name__}, and not text or a dict")
        if not answer.keys() & {"final_text", "finalText", "error"}:
            return AgentFailure("returned a dict without final_text")
        # Converted to JSON types, so that unpickling imports none of the agent's classes into the parent.
        turn_fields = json.loads(json.dumps(dict(answer), default=str))
    except BaseException as error:
        return _describe_exception(error)
    return AgentResponse(turn_fields, round(1000 * (time.monotonic() - start_s)))


async def _await_result(awaitable: Awaitable[object]) -> object:
    """Return the result of `awaitable`. `asyncio.Runner.run` accepts only coroutines."""
    return await awaitable


def _describe_exception(error: BaseException) -> AgentFailure:
    """Return a failure with the type and the message of `error`."""
    return AgentFailure(f"raised {type(error).__name__}: {error}")
