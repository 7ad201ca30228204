"""Parses the `[checks.<name>]` tables of the config file."""

import inspect
import sys
from pathlib import Path
from typing import Annotated, Any, Final, override

import msgspec
from msgspec import Meta, Struct

from afterword.checks import Finished
from afterword.config.custom_code import import_function
from afterword.model.series import Scorer, compute_scorer_version
from afterword.scoring import checks
from afterword.scoring.checks import Check


class _CheckConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    """The keys that every `[checks.<name>]` table accepts."""

    slices: list[str] | None = None

    def build_function(self, config_directory: Path) -> tuple[checks.CheckFunction, object]:
        """Return the check's function, and the parameters from which its version is computed.

        Files and modules are resolved relative to `config_directory`.
        """
        raise NotImplementedError


class _NoErrorConfig(_CheckConfig):
    """The `[checks.no_error]` table. The check passes an activation whose status is `completed`."""

    @override
    def build_function(self, config_directory: Path) -> tuple[checks.CheckFunction, object]:
        """Return the check's function, which has no version parameters."""
        return checks.check_no_error, None


class _ToolsOkConfig(_CheckConfig):
    """The `[checks.tools_ok]` table. The check fails an activation that has a failed tool call."""

    @override
    def build_function(self, config_directory: Path) -> tuple[checks.CheckFunction, object]:
        """Return the check's function, which has no version parameters."""
        return checks.check_tools_ok, None


class _LatencyConfig(_CheckConfig):
    """The `[checks.latency]` table. The check fails an activation that took longer than `max_ms`."""

    max_ms: Annotated[int, Meta(ge=0)]

    @override
    def build_function(self, config_directory: Path) -> tuple[checks.CheckFunction, object]:
        """Return the check's function, and `max_ms`, from which its version is computed."""
        return checks.LatencyCheck(self.max_ms), self.max_ms


class _ValidOutputConfig(_CheckConfig):
    """The `[checks.valid_output]` table. The check validates the answer as JSON against `schema`."""

    schema: str | dict[str, Any]
    """A JSON Schema, or the path of a file that contains one."""

    @override
    def build_function(self, config_directory: Path) -> tuple[checks.CheckFunction, object]:
        """Return the check's function, and the parsed schema, from which its version is computed."""
        schema = self.schema
        if isinstance(schema, str):
            schema_text = (config_directory / schema).read_text("utf-8-sig")
            schema = msgspec.json.decode(schema_text, type=dict[str, Any])
        return checks.ValidOutputCheck(schema), schema


class _ClaimsBackedConfig(_CheckConfig):
    """The `[checks.claims_backed]` table. The check fails a claim with no supporting tool call."""

    claims: Annotated[list[checks.Claim], Meta(min_length=1)]

    @override
    def build_function(self, config_directory: Path) -> tuple[checks.CheckFunction, object]:
        """Return the check's function, and `claims`, from which its version is computed."""
        return checks.ClaimsBackedCheck(self.claims), self.claims


class _CustomCheckConfig(_CheckConfig):
    """The table of a check that a user's function implements. Its version is a hash of that source text."""

    function: str
    """`module:name`."""

    @override
    def build_function(self, config_directory: Path) -> tuple[checks.CheckFunction, object]:
        """Import `function`. Return a wrapper, and its source or else its name as the version parameter."""
        if str(config_directory) not in sys.path:
            sys.path.append(str(config_directory))
        try:
            function, source = import_function(self.function)
            inspect.signature(function).bind(None)
        except (Exception, SystemExit) as error:
            raise ValueError(f"{self.function} failed to load: {type(error).__name__}: {error}") from error
        if inspect.iscoroutinefunction(function):
            raise ValueError(f"{self.function} must not be async")
        return lambda context: function(Finished.from_context(context)), source or self.function


_BUILT_IN_CHECKS: Final[dict[str, type[_CheckConfig]]] = {
    "no_error": _NoErrorConfig,
    "tools_ok": _ToolsOkConfig,
    "latency": _LatencyConfig,
    "valid_output": _ValidOutputConfig,
    "claims_backed": _ClaimsBackedConfig,
}
DEFAULT_CHECK_TABLES: Final[dict[str, dict[str, Any]]] = {"no_error": {}, "tools_ok": {}}
"""The checks that are enabled unless the config file disables them."""


def parse_check(name: str, fields: dict[str, Any], config_directory: Path) -> Check:
    """Build the check `name` from the `fields` of its table. Raises `ValueError` if they are invalid."""
    if name not in _BUILT_IN_CHECKS and "function" not in fields:
        raise ValueError(f'is none of {", ".join(_BUILT_IN_CHECKS)}, and has no function = "module:name"')
    config = msgspec.convert(fields, _BUILT_IN_CHECKS.get(name, _CustomCheckConfig))
    function, version_parameters = config.build_function(config_directory)
    scorer = Scorer(name, compute_scorer_version(name, version_parameters))
    return Check(scorer, function, frozenset(config.slices or ()) or None)
