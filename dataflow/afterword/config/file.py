"""Loads and validates the TOML config file."""

import re
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Final

import msgspec
from msgspec import Meta, Struct

from afterword.config.checks import DEFAULT_CHECK_TABLES, parse_check
from afterword.config.rubrics import BUILT_IN_RUBRICS, parse_rubric
from afterword.config.sampling import JudgeTable
from afterword.config.settings import Settings
from afterword.errors import AfterwordError
from afterword.model.prices import Price
from afterword.model.series import compute_scorer_version
from afterword.redaction import Redactor
from afterword.scoring.checks import Check
from afterword.scoring.outcome_labels import OUTCOME_LABEL_SCORER_NAME, OutcomeLabelScorer
from afterword.scoring.rubric import Rubric
from afterword.scoring.scorer import Signal

_Tables = dict[str, dict[str, Any]]

_SCORER_NAME_PATTERN: Final = re.compile(r"[\w-]{1,64}")
_DEFAULT_HORIZON_S: Final = 86_400


class Config(Struct, frozen=True, kw_only=True):
    """The validated contents of the config file, with defaults applied."""

    checks: Sequence[Check]
    rubrics: Mapping[str, Rubric]
    """By the key of the rubric's table."""
    judge: JudgeTable
    signals: Sequence[Signal]
    label_scorer: OutcomeLabelScorer
    redactor: Redactor
    source: bytes
    """The bytes from which this was parsed, for detecting edits."""


class _OutcomesTable(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[outcomes]` table: the outcome labels that fail `no_bad_outcome`, and its time horizon."""

    bad: frozenset[str] = frozenset()
    horizon_s: Annotated[int, Meta(gt=0)] | None = None

    def build_label_scorer(self, deadline_s: int) -> OutcomeLabelScorer:
        """Return the `no_bad_outcome` scorer. Raises `ValueError` if `horizon_s` exceeds `deadline_s`."""
        if (horizon_s := self.horizon_s or min(deadline_s, _DEFAULT_HORIZON_S)) > deadline_s:
            raise ValueError(f"horizon_s is over AFTERWORD_DEADLINE_S, which is {deadline_s}")
        version = compute_scorer_version(OUTCOME_LABEL_SCORER_NAME, [sorted(self.bad), horizon_s])
        return OutcomeLabelScorer(1000 * horizon_s, self.bad, version)


class _ConfigFile(Struct, forbid_unknown_fields=True):
    """The top-level tables of the config file."""

    checks: _Tables = {}
    rubrics: _Tables = {}
    judge: JudgeTable = msgspec.field(default_factory=JudgeTable)
    prices: dict[str, Price] = {}
    signals: tuple[Signal, ...] = (Signal(frozenset({"thumbs_down", "escalated"})),)
    outcomes: _OutcomesTable = _OutcomesTable()
    redact: dict[str, str] = {}


def load_config(
    settings: Settings, provider_model: str | None = None, extra_rubrics: _Tables | None = None
) -> Config:
    """Load the file `settings.config`, or the defaults if it is not set.

    `provider_model` replaces `settings.judge_model` as the default model, and `extra_rubrics` are tables
    that a command adds. Raises `AfterwordError` with one line that locates the first error.
    """
    path = settings.config
    with _translate_errors(f"AFTERWORD_CONFIG={path}"):
        source = path.read_bytes() if path else b""
        file = msgspec.convert(tomllib.loads(source.decode("utf-8-sig")), _ConfigFile)
        redactor, label_scorer = Redactor(file.redact), file.outcomes.build_label_scorer(settings.deadline_s)
    location_prefix = f"{path}, " if path else ""

    provider, default_model = settings.get_provider_spec(), provider_model or settings.judge_model
    default_rubric_tables: _Tables = {key: {} for key in BUILT_IN_RUBRICS}
    rubrics: dict[str, Rubric] = {}
    for key, table in (default_rubric_tables | file.rubrics | (extra_rubrics or {})).items():
        with _translate_errors(f"{location_prefix}[rubrics.{key}]"):
            if (fields := _get_fields_if_enabled(key, table)) is not None:
                rubric = parse_rubric(key, fields, provider, default_model, file.prices)
                _validate_scorer_name(rubric.scorer.name, [OUTCOME_LABEL_SCORER_NAME])
                if any(existing.scorer == rubric.scorer for existing in rubrics.values()):
                    raise ValueError("is the same as another rubric of its scorer")
                rubrics[key] = rubric

    config_directory = (path or Path()).absolute().parent
    reserved_names = [
        OUTCOME_LABEL_SCORER_NAME,
        *BUILT_IN_RUBRICS,
        *(rubric.scorer.name for rubric in rubrics.values()),
    ]
    checks = []
    for name, table in (DEFAULT_CHECK_TABLES | file.checks).items():
        with _translate_errors(f"{location_prefix}[checks.{name}]"):
            if (fields := _get_fields_if_enabled(name, table)) is not None:
                _validate_scorer_name(name, reserved_names)
                checks.append(parse_check(name, fields, config_directory))
    return Config(
        checks=checks,
        rubrics=rubrics,
        judge=file.judge,
        signals=file.signals,
        label_scorer=label_scorer,
        redactor=redactor,
        source=source,
    )


def _get_fields_if_enabled(name: str, table: dict[str, Any]) -> dict[str, Any] | None:
    """Validate `name`, and return `table` without its key `enabled`, or None if that key is false."""
    _validate_scorer_name(name)
    fields = dict(table)
    return fields if msgspec.convert(fields.pop("enabled", True), bool) else None


def _validate_scorer_name(name: str, reserved_names: Collection[str] = ()) -> None:
    """Raise `ValueError` if `name` is malformed or is in `reserved_names`."""
    if not _SCORER_NAME_PATTERN.fullmatch(name):
        raise ValueError("a name is up to 64 letters, digits, _ and -")
    if name in reserved_names:
        raise ValueError(f"{name} is the name of a rubric or of another scorer")


@contextmanager
def _translate_errors(location: str) -> Iterator[None]:
    """Re-raise an I/O, decoding or validation error as a one-line `AfterwordError` that names `location`."""
    try:
        yield
    except OSError as error:
        raise AfterwordError(f"{location}: cannot read {error.filename}: {error.strerror}") from None
    except UnicodeError:
        raise AfterwordError(f"{location}: save the file as UTF-8") from None
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise AfterwordError(f"{location}: {str(error).splitlines()[0]}") from None
