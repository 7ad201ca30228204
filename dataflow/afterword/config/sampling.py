"""Parses the `[judge]` table of the config file, and resolves the sampling rates and the budget."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from afterword.config.settings import Settings

_Rate = Annotated[float, Meta(ge=0, le=1)]


class SamplingSettings(Struct, frozen=True):
    """The judge's effective sampling rates and daily budget."""

    sample_rate: float
    sample_rates: dict[str, float]
    """By slice or scenario. These take precedence over `sample_rate`."""
    daily_budget_usd: float


class _SamplingLayer(Struct, kw_only=True, forbid_unknown_fields=True):
    """The sampling settings from one source. Each is optional."""

    sample_rate: _Rate | None = None
    sample_rates: dict[str, _Rate] = {}
    daily_budget_usd: Annotated[float, Meta(ge=0, le=1e9)] | None = None

    def apply_to(self, base: SamplingSettings) -> SamplingSettings:
        """Return `base` with the values that this layer sets. `sample_rates` are merged by name."""
        return SamplingSettings(
            sample_rate=base.sample_rate if self.sample_rate is None else self.sample_rate,
            sample_rates=base.sample_rates | self.sample_rates,
            daily_budget_usd=base.daily_budget_usd
            if self.daily_budget_usd is None
            else self.daily_budget_usd,
        )


class _TimedOverride(_SamplingLayer):
    """A `[[judge.overrides]]` entry, which applies before the time `until`."""

    until: Annotated[datetime, Meta(tz=True)]


class JudgeTable(_SamplingLayer):
    """The `[judge]` table: the sampling rates, the daily budget and timed overrides of both."""

    overrides: list[_TimedOverride] = []

    def resolve_sampling(self, settings: Settings, now_ms: int) -> SamplingSettings:
        """Return the sampling settings in effect at `now_ms`.

        The precedence, lowest first, is: defaults, this table, the environment, each unexpired override.
        """
        values = {name: getattr(settings, f"judge_{name}") for name in SamplingSettings.__struct_fields__}
        environment = {
            name: value for name, value in values.items() if f"judge_{name}" in settings.model_fields_set
        }
        sampling = _SamplingLayer(**environment).apply_to(self.apply_to(SamplingSettings(**values)))
        for override in self.overrides:
            if now_ms < 1000 * override.until.timestamp():
                if override.sample_rate is not None:  # An override's overall rate also replaces named rates.
                    sampling = replace(sampling, sample_rates={})
                sampling = override.apply_to(sampling)
        return sampling
