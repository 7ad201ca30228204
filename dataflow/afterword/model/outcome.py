"""The business result that is joined to an activation."""

from typing import Annotated

from msgspec import Meta

from afterword.model.limits import MAX_KEY_BYTES, MAX_NAME_LENGTH, MAX_TIME_MS
from afterword.model.stored import StoredValue

_Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
_Id = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]


# Encoded by field name, in the input and in state alike. A new field needs a default.
class Outcome(StoredValue, array_like=False, frozen=True, omit_defaults=True, kw_only=True):
    """A business result, such as a chargeback, with the identity of the activation that it is about."""

    scenario: _Name
    label: _Name
    event_time_ms: Annotated[int, Meta(gt=0, lt=MAX_TIME_MS)]
    entity_key: Annotated[str, Meta(max_length=2 * MAX_KEY_BYTES)] | None = None
    seq: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    trace_id: _Id | None = None
    turn_id: _Id | None = None
    activation_time_ms: Annotated[int, Meta(ge=0, lt=MAX_TIME_MS)] | None = None
