"""The durable record of the batches that have been sent, or may have been."""

from pathlib import Path

from afterword.state.files import BatchJournalFile, OpenBatch, read_journal, write_json_file


class BatchJournal:
    """The batches in `file`, indexed by `custom_id`. Every change is on disk before its method returns."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.batches = read_journal(file).batches
        """Oldest first."""
        self._latest_batches = {custom_id: batch for batch in self.batches for custom_id in batch.requests}

    @property
    def reserved_usd(self) -> float:
        """An upper bound on what the journaled batches will still be charged to this process's budget."""
        return sum(batch.max_cost_usd * batch.unpaid_fraction for batch in self.batches)

    def get_latest_batch(self, custom_id: str) -> OpenBatch | None:
        """Return the most recent batch that contains the request `custom_id`, if any."""
        return self._latest_batches.get(custom_id)

    def add_batch(self, batch: OpenBatch) -> None:
        """Append `batch` and save the journal."""
        self.batches.append(batch)
        self._latest_batches |= dict.fromkeys(batch.requests, batch)
        self.save()

    def remove_batch(self, batch: OpenBatch) -> None:
        """Remove `batch` and save the journal."""
        self.batches.remove(batch)
        for custom_id in batch.requests:
            if self._latest_batches.get(custom_id) is batch:
                del self._latest_batches[custom_id]
        self.save()

    def save(self) -> None:
        """Write the journal to its file. Call this after modifying a batch in place."""
        write_json_file(self._file, BatchJournalFile(batches=self.batches))
