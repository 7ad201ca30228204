"""The judge's durable queue."""

from collections import Counter
from collections.abc import Iterator
from typing import Final

from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.scoring.state import JudgeTask, QueueMetadata
from afterword.state import keys
from afterword.state.store import StateStore

# A page is rewritten whenever a task leaves it, so it must stay small.
_MAX_PAGE_TASKS: Final = 128
_MAX_PAGE_CHARACTERS: Final = 1 << 18

type QueuePosition = tuple[int, int]
"""The index of a page, and a task's index in it."""

type _Page = dict[int, JudgeTask]


class JudgeQueue:
    """A paged FIFO queue whose tasks stay stored until they complete, in any order.

    After a restart, whatever it still holds is dispatched again.
    """

    def __init__(self, store: StateStore, window_ms: int) -> None:
        self._window_ms = window_ms
        self._pages = store.open_table(keys.QUEUE_PAGES)
        self._metadata = store.open_value(keys.QUEUE_METADATA, QueueMetadata())
        self._in_flight_pages: dict[int, _Page] = {}
        self._next_page_index = self._metadata.value.head

    def __len__(self) -> int:
        return sum(self._metadata.value.pending_by_window.values())

    def get_oldest_window_start_ms(self) -> int:
        """Return the start of the earliest window that has a queued task, or `MAX_TIMESTAMP_MS`."""
        return min(self._metadata.value.pending_by_window, default=MAX_TIMESTAMP_MS)

    def append(self, tasks: list[JudgeTask]) -> None:
        """Add `tasks` at the tail."""
        metadata = self._metadata.value
        for page in _split_into_pages(tasks):
            self._pages.put(str(metadata.tail), page)
            metadata.tail += 1
        self._update_pending_counts(tasks, 1)

    def dispatch(self, max_in_flight: int) -> list[tuple[QueuePosition, JudgeTask]]:
        """Return the next tasks and mark them as in flight, a page at a time, until `max_in_flight` are."""
        metadata, in_flight_count = self._metadata.value, sum(map(len, self._in_flight_pages.values()))
        dispatched: list[tuple[QueuePosition, JudgeTask]] = []
        while self._next_page_index < metadata.tail and in_flight_count + len(dispatched) < max_in_flight:
            page_index, self._next_page_index = self._next_page_index, self._next_page_index + 1
            if page := self._pages.get(str(page_index)):
                self._in_flight_pages[page_index] = page
                dispatched += [((page_index, task_index), task) for task_index, task in page.items()]
        if (head := next(iter(self._in_flight_pages), self._next_page_index)) != metadata.head:
            metadata.head = head
            self._metadata.save()
        return dispatched

    def complete(self, positions: list[QueuePosition]) -> list[JudgeTask]:
        """Remove and return the in-flight tasks at `positions`."""
        tasks = [self._in_flight_pages[page_index].pop(task_index) for page_index, task_index in positions]
        for page_index in {page_index for page_index, _ in positions}:
            if page := self._in_flight_pages[page_index]:
                self._pages.put(str(page_index), page)
            else:
                del self._in_flight_pages[page_index]
                self._pages.delete(str(page_index))
        self._update_pending_counts(tasks, -1)
        return tasks

    def _update_pending_counts(self, tasks: list[JudgeTask], sign: int) -> None:
        """Add `tasks` to the pending counts of their windows, or with a `sign` of -1 remove them."""
        pending_by_window, window_ms = self._metadata.value.pending_by_window, self._window_ms
        window_indexes = [max(task.event_time_ms, task.session_time_ms or 0) // window_ms for task in tasks]
        for window_index, task_count in Counter(window_indexes).items():
            if pending_count := pending_by_window.pop(window_index * window_ms, 0) + sign * task_count:
                pending_by_window[window_index * window_ms] = pending_count
            self._metadata.save()


def _split_into_pages(tasks: list[JudgeTask]) -> Iterator[_Page]:
    """Yield `tasks` in pages that are bounded in both tasks and characters of text."""
    page: _Page = {}
    character_count = 0
    for task in tasks:
        page[len(page)] = task
        if transcript := task.transcript:
            character_count += len(transcript.user_text) + len(transcript.final_text) + len(transcript.error)
        character_count += _MAX_PAGE_CHARACTERS // 4 if task.history else 0
        if len(page) == _MAX_PAGE_TASKS or character_count >= _MAX_PAGE_CHARACTERS:
            yield page
            page, character_count = {}, 0
    if page:
        yield page
