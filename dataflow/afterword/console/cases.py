"""Lists, expires and exports the eval cases that reviewers have confirmed."""

from collections.abc import Iterable
from datetime import UTC, date, datetime

import msgspec
from msgspec.structs import replace

from afterword.console.store import Store
from afterword.errors import AfterwordError
from afterword.gate.cases import EvalCase, encode_adk_evalset, encode_cases


def get_utc_date() -> date:
    """Return the current date in UTC."""
    return datetime.now(UTC).date()


def list_confirmed_cases(store: Store) -> list[EvalCase]:
    """Return all confirmed cases, including expired ones, newest first."""
    query = "SELECT body FROM cases WHERE body IS NOT NULL ORDER BY rowid DESC"
    return [msgspec.json.decode(body, type=EvalCase) for [body] in store.execute(query)]


def expire_cases(store: Store, case_ids: Iterable[str], expiry_date: date) -> None:
    """Set `expiry_date` on each case in `case_ids` that has none, in one transaction.

    Raises `AfterwordError`, and changes nothing, if an id is not that of a confirmed case.
    """
    with store:
        cases_by_id = {case.id: case for case in list_confirmed_cases(store)}
        for case_id in case_ids:
            if (case := cases_by_id.get(case_id)) is None:
                raise AfterwordError(f"no confirmed case has the id {case_id!r}: `export` prints the ids")
            body = msgspec.json.encode(replace(case, expires=case.expires or expiry_date))
            store.execute("UPDATE cases SET body = ? WHERE id = ?", [body, case_id])


def export_cases(store: Store, evalset_name: str | None) -> bytes:
    """Return the confirmed cases as an ADK eval set named `evalset_name`, or as JSON Lines if that is None.

    An eval set has no expiry field, so it omits expired cases.
    """
    cases = list_confirmed_cases(store)
    if evalset_name is None:
        return encode_cases(cases)
    return encode_adk_evalset([case for case in cases if not case.is_expired(get_utc_date())], evalset_name)
