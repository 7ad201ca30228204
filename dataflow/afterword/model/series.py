"""The identity of a scorer and of a score series, which is used from scoring to the console."""

from hashlib import sha256
from typing import Final, Self

import msgspec

from afterword.model.rows import AggregateRow
from afterword.model.stored import StoredValue

ALL_SLICES: Final = "*"
"""The `slice` of the series that totals all slices."""


class Scorer(StoredValue, frozen=True, order=True, cache_hash=True):
    """Identifies one version of a check or rubric. The scores of different scorers are never mixed."""

    name: str
    prompt_version: str
    model: str = ""
    """The judge's model. A check has none."""


class SeriesKey(StoredValue, frozen=True, order=True, cache_hash=True, kw_only=True):
    """Identifies the scores that are aggregated together. Each window has one aggregate row for each key."""

    agent_id: str
    release: str
    slice: str
    scenario: str = ""
    """The outcome's scenario. As in the rows, it is empty for a score that involves no outcome."""
    scorer: Scorer

    @classmethod
    def from_row(cls, row: AggregateRow) -> Self:
        """Return the key of the series that `row` aggregates."""
        return cls(
            agent_id=row.agent_id,
            release=row.release,
            slice=row.slice,
            scenario=row.scenario,
            scorer=Scorer(row.scorer, row.judge_prompt_version, row.judge_model),
        )


def compute_scorer_version(name: str, definition: object) -> str:
    """Return the version of the scorer `name`: a hash of `definition`, which is all that affects scores."""
    return f"{name}-{sha256(msgspec.json.encode(definition, order='sorted')).hexdigest()[:8]}"
