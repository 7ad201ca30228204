"""The source and the sink of `replay`. It always starts from empty state, so neither keeps a position."""

from collections.abc import Iterator
from pathlib import Path

from afterword.model.cluster import SINGLE_PROCESS, Cluster
from afterword.model.envelopes import SourceBatch, SourcePosition, SourceProgress, Watermarks
from afterword.model.output import OutputBatch
from afterword.model.rows import STREAMS
from afterword.transports.base import FlowControl
from afterword.transports.lines import CHUNK_BYTES, InputFiles, read_file_batches


class FileSource:
    """A `Source` of this process's share of some files. After the last line, the watermark is `as_of_ms`.

    It then keeps ticking until the dataflow has finished.
    """

    def __init__(
        self,
        files: InputFiles,
        as_of_ms: int,
        control: FlowControl,
        chunk_bytes: int = CHUNK_BYTES,
        cluster: Cluster = SINGLE_PROCESS,
    ) -> None:
        self.formats_by_input = {format_name: format_name for format_name in files}
        self._control = control
        self._clock_ms = max(control.clock.now_ms(), as_of_ms)
        self._final_progress = SourceProgress(watermarks=Watermarks(event_time_ms=as_of_ms, is_final=True))
        self._unfinished_readers: dict[str, Iterator[SourceBatch]] = {
            format_name: read_file_batches(format_name, paths, self._clock_ms, chunk_bytes, cluster)
            for format_name, paths in files.items()
        }

    def start(self) -> None:
        """Do nothing, since files are opened when they are first read."""

    def poll(self) -> list[SourceBatch] | None:
        """Return the next batch of each input, or None once the dataflow has finished."""
        if self._control.shutdown_event.is_set():
            return None
        return [self._read_batch(format_name) for format_name in self.formats_by_input]

    def get_poll_delay_s(self) -> float:
        """Return 0 while there is anything left to read, and afterwards the delay between ticks."""
        return 0 if self._unfinished_readers else self._control.get_tick_delay_s()

    def prepare_commit(self) -> None:
        """Do nothing, since files need no acknowledgement."""

    def _read_batch(self, format_name: str) -> SourceBatch:
        """Return the next chunk of an input's files, or after the last one an empty batch that is final."""
        if (reader := self._unfinished_readers.get(format_name)) and (batch := next(reader, None)):
            return batch
        self._unfinished_readers.pop(format_name, None)
        return SourceBatch(
            input_name=format_name,
            format_name=format_name,
            messages=(),
            get_position=lambda _: SourcePosition(),
            estimate_progress=lambda _: self._final_progress,
            clock_ms=self._clock_ms,
        )


class FileSink:
    """A `Sink` that appends to `<stream>.jsonl`, and creates that file even for an empty stream.

    The processes share the files. Each write is of whole lines, and the operating system keeps appends apart.
    """

    def __init__(self, directory: Path) -> None:
        self._files = {stream: (directory / f"{stream}.jsonl").open("ab") for stream in STREAMS}

    def write(self, batch: OutputBatch) -> None:
        """Append the rows of `batch` to their streams' files."""
        for stream, blocks in batch.encoded_rows.items():
            for block in blocks:
                self._files[stream].write(block)
                self._files[stream].flush()

    def flush(self) -> None:
        """Do nothing, since `write` buffers no row."""

    def is_blocked(self) -> bool:
        """Return False, since a file exerts no backpressure."""
        return False

    def close(self) -> None:
        """Close the files."""
        for file in self._files.values():
            file.close()
