"""Wraps a function, coroutine function or generator function in one of the same kind that reports its calls.

If a function of any kind returns a coroutine or a generator, its call lasts until that has ended.
"""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from functools import wraps
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Self, cast

from afterword.capture._turn import Turn, active_turn


class CallObserver:
    """Receives the results and the end of one call of an instrumented function. Its methods must not raise.

    As a context manager, it calls `on_end` when the block exits.
    """

    turn: Turn | None
    """The active turn while the function's body runs, but not while a generator's consumer runs."""

    def on_result(self, value: object) -> None:
        """Handle a `value` that the function returned or yielded."""

    def on_end(self, error: BaseException | None) -> None:
        """Handle the end of the call. `error` is the exception that ended it, if any."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.on_end(error)


class _TurnScope:
    """A context manager that makes `turn` the active turn, and restores the previous one on exit."""

    def __init__(self, turn: Turn | None) -> None:
        self._turn = turn

    def __enter__(self) -> None:
        self._previous_turn = active_turn.get()
        active_turn.set(self._turn)

    def __exit__(self, *_: object) -> None:
        # The garbage collector can close a coroutine in an unrelated context, which must not be modified.
        if active_turn.get() is self._turn:
            active_turn.set(self._previous_turn)


def instrument_function[**P, T](
    function: Callable[P, T], create_observer: Callable[[tuple[Any, ...], dict[str, Any]], CallObserver]
) -> Callable[P, T]:
    """Wrap `function` so that each call reports to the observer that `create_observer(args, kwargs)` returns.

    The wrapper is of the same kind as `function`, and passes its results and exceptions through.
    """
    target = cast(Callable[..., Any], function)

    def start_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[CallObserver, Any]:
        """Call `function` in the turn of a new observer, and return the observer and the result."""
        # For speed, this and `_observe_awaitable` inline the context managers that the generators use.
        observer = create_observer(args, kwargs)
        token = active_turn.set(observer.turn)
        try:
            return observer, target(*args, **kwargs)
        except BaseException as error:
            observer.on_end(error)
            raise
        finally:
            active_turn.reset(token)

    def call_function(*args: Any, **kwargs: Any) -> Any:
        """Run one observed call of a regular function."""
        return _observe_result(*start_call(args, kwargs))

    async def call_coroutine_function(*args: Any, **kwargs: Any) -> Any:
        """Run one observed call of a coroutine function."""
        return await _observe_awaitable(*start_call(args, kwargs))

    def call_generator_function(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        """Run one observed call of a generator function."""
        return (yield from _observe_generator(*start_call(args, kwargs)))

    wrapper_by_predicate: dict[Callable[[Any], bool], Callable[..., Any]] = {
        inspect.iscoroutinefunction: call_coroutine_function,
        inspect.isgeneratorfunction: call_generator_function,
        inspect.isasyncgenfunction: _build_async_generator_wrapper(start_call),
    }
    for is_kind, wrapper in wrapper_by_predicate.items():
        if is_kind(target) or is_kind(type(target).__call__):
            return cast(Callable[P, T], wraps(function)(wrapper))
    return cast(Callable[P, T], wraps(function)(call_function))


def _observe_result(observer: CallObserver, result: Any) -> Any:
    """Report `result` to `observer` and return it. A coroutine or a generator is wrapped instead."""
    result_type = type(result)
    if result_type is CoroutineType:
        return _observe_awaitable(observer, result)
    if result_type is GeneratorType:
        return _observe_generator(observer, result)
    if result_type is AsyncGeneratorType:
        return _build_async_generator_wrapper(lambda _args, _kwargs: (observer, result))()
    observer.on_result(result)
    observer.on_end(None)
    return result


async def _observe_awaitable(observer: CallObserver, awaitable: Awaitable[Any]) -> Any:
    """Await `awaitable` in the turn of `observer`, and report its result or exception."""
    previous_turn = active_turn.get()
    active_turn.set(observer.turn)
    try:
        result = await awaitable
    except BaseException as error:
        observer.on_end(error)
        raise
    finally:
        if active_turn.get() is observer.turn:  # See `_TurnScope.__exit__`.
            active_turn.set(previous_turn)
    return _observe_result(observer, result)


def _observe_generator(observer: CallObserver, generator: Any) -> Generator[Any, Any, Any]:
    """Delegate to `generator`, resuming it in the turn of `observer` and reporting each value it yields."""
    with observer:
        resume, argument = generator.send, None
        while True:
            try:
                with _TurnScope(observer.turn):
                    observer.on_result(chunk := resume(argument))
            except StopIteration as stop:
                return stop.value
            try:
                resume, argument = generator.send, (yield chunk)
            except GeneratorExit:
                with _TurnScope(observer.turn):
                    generator.close()
                raise
            except BaseException as error:
                resume, argument = generator.throw, error


def _build_async_generator_wrapper(
    start_call: Callable[[tuple[Any, ...], dict[str, Any]], tuple[CallObserver, Any]],
) -> Callable[..., AsyncGenerator[Any, Any]]:
    """Return an async generator function that delegates to the async generator from `start_call`.

    An async generator has no `yield from`, so the delegation loop has to be in the wrapper itself.
    """

    async def call_async_generator_function(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        """Run one observed call of an async generator function."""
        observer, generator = start_call(args, kwargs)
        with observer:
            resume, argument = generator.asend, None
            while True:
                try:
                    with _TurnScope(observer.turn):
                        observer.on_result(chunk := await resume(argument))
                except StopAsyncIteration:
                    return
                try:
                    resume, argument = generator.asend, (yield chunk)
                except GeneratorExit:
                    with _TurnScope(observer.turn):
                        await generator.aclose()
                    raise
                except BaseException as error:
                    resume, argument = generator.athrow, error

    return call_async_generator_function
