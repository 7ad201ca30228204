"""Builds the components that depend on the config file, and replaces them when it changes."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from msgspec import Struct

from afterword.clock import Clock
from afterword.config.file import Config
from afterword.config.sampling import SamplingSettings
from afterword.config.settings import Settings
from afterword.errors import AfterwordError
from afterword.ingestion.sanitizer import InputSanitizer
from afterword.judge.executor import JudgeExecutor
from afterword.model.rows import AlertName
from afterword.scoring.outcome_labels import OutcomeLabelScorer
from afterword.scoring.sampling import AdaptiveSamplingController, Sampler
from afterword.scoring.scorer import ActivationScorer
from afterword.telemetry.metrics import Telemetry

_POLL_INTERVAL_MS: Final = 1000
# To estimate the cost of a call until there has been one.
_TYPICAL_INPUT_TOKENS: Final = 1000
_TYPICAL_OUTPUT_TOKENS: Final = 200

_log = logging.getLogger(__name__)


class ActiveConfig(Struct, frozen=True, kw_only=True):
    """The config in effect, and the components that are built from it. It is replaced as a whole."""

    config: Config
    sampling: SamplingSettings
    sanitizer: InputSanitizer
    scorer: ActivationScorer


class ConfigReloader:
    """Keeps `active` current with the config file and its timed overrides, and drives adaptive sampling.

    Without `reload_config`, as in `replay`, the config never changes and the rates are never lowered.
    """

    def __init__(
        self,
        *,
        settings: Settings,
        config: Config,
        reload_config: Callable[[], Config] | None,
        expects_outcomes: bool,
        executor: JudgeExecutor,
        budget_fraction: float,
        telemetry: Telemetry,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._reload_config = reload_config
        self._expects_outcomes = expects_outcomes
        self._executor = executor
        self._budget_fraction = budget_fraction
        self._telemetry = telemetry
        self._clock = clock
        self._controller = (
            AdaptiveSamplingController(settings.judge_queue_limit * budget_fraction)
            if reload_config and executor.budget
            else None
        )
        self._last_poll_ms = clock.now_ms()
        self._last_read_source: bytes | None = config.source
        self._last_loaded_source: bytes | None = config.source
        self._load_error: str | None = None
        self._limiting_resource: str | None = None
        self.judge_queue_length = 0
        """Set by the judge operator."""
        self.active = self._activate_config(config, config.judge.resolve_sampling(settings, clock.now_ms()))

    def poll(self) -> None:
        """Apply any change of the file or the overrides, and update the sampling rates.

        Call it between batches.
        """
        clock_ms = self._clock.now_ms()
        if self._reload_config and not 0 <= clock_ms - self._last_poll_ms < _POLL_INTERVAL_MS:
            self._last_poll_ms = clock_ms
            config = self._load_edited_config(self._reload_config) or self.active.config
            sampling = config.judge.resolve_sampling(self._settings, clock_ms)
            if config is not self.active.config or sampling != self.active.sampling:
                self.active = self._activate_config(config, sampling)
                _log.info("applied %s, rubrics %s", sampling, ", ".join(config.rubrics))
        if self._controller and (budget := self._executor.budget):
            prices = [rubric.price for rubric in self.active.config.rubrics.values() if rubric.price]
            typical_costs_usd = (
                price.compute_cost_usd(_TYPICAL_INPUT_TOKENS, _TYPICAL_OUTPUT_TOKENS) for price in prices
            )
            # A burst can lower the rates within one batch, and `update` may then find no limit.
            limited_last_batch = self._controller.limiting_resource
            self._controller.update(
                queue_length=self.judge_queue_length,
                call_usd=budget.average_call_usd or max(typical_costs_usd, default=0),
                remaining_usd=budget.get_remaining_usd(),
                daily_usd=budget.daily_usd,
                clock_ms=clock_ms,
            )
            self._limiting_resource = self._controller.limiting_resource or limited_last_batch
            self._telemetry.status.sampling_factor = self._controller.rate_factor

    def get_operational_conditions(self) -> dict[AlertName, str]:
        """Return the message of each operational alert whose condition holds in this process."""
        conditions: dict[AlertName, str] = {}
        if self._reload_config and (reason := self._executor.pause_reason):
            conditions["judge_paused"] = f"The judge is paused, and sampled rows are waiting: {reason}."
        if self._load_error:
            conditions["config_refused"] = (
                f"An edit was refused, and the settings before it stay: {self._load_error}."
            )
        if (resource := self._limiting_resource) and self.active.sampling.daily_budget_usd:
            reason = (
                "the day's budget would not last" if resource == "budget" else "its queue is over the limit"
            )
            conditions["sampling_reduced"] = f"The judge is sampling below the configured rates, as {reason}."
        return conditions

    def _load_edited_config(self, reload_config: Callable[[], Config]) -> Config | None:
        """Return the new config if the file has been edited and is valid, and otherwise None."""
        if not (path := self._settings.config):
            return None
        previous_source, self._last_read_source = self._last_read_source, None
        with suppress(OSError):
            self._last_read_source = path.read_bytes()
        # The content must be stable for a whole poll: half a file can be valid, and an empty one judges all.
        if self._last_read_source != previous_source or self._last_read_source == self._last_loaded_source:
            return None
        self._last_loaded_source = self._last_read_source
        try:
            config = reload_config()
            if config.label_scorer.horizon_ms != self.active.config.label_scorer.horizon_ms:
                raise AfterwordError(f"{path}: a change of horizon_s takes a restart")
        except AfterwordError as error:
            _log.error("refused: %s", error)
            self._load_error = str(error)
            return None
        self._load_error = None
        return config

    def _activate_config(self, config: Config, sampling: SamplingSettings) -> ActiveConfig:
        """Pass `config` to the executor and the controller, and return the components for it."""
        settings, rubrics = self._settings, list(config.rubrics.values())
        self._executor.rubrics = config.rubrics
        if self._executor.budget:
            self._executor.budget.daily_usd = sampling.daily_budget_usd * self._budget_fraction
        if self._controller:
            self._controller.calls_per_sample = max(
                Counter(rubric.subject for rubric in rubrics).values(), default=1
            )
        self._telemetry.counters.register_scorers(
            [check.scorer.name for check in config.checks] + [rubric.scorer.name for rubric in rubrics]
        )
        label_scorer = config.label_scorer
        scorer = ActivationScorer(
            checks=config.checks,
            rubrics=rubrics,
            signals=config.signals,
            label_scorer=label_scorer
            if self._expects_outcomes
            else OutcomeLabelScorer(label_scorer.horizon_ms),
            sampler=Sampler(
                default_rate=sampling.sample_rate,
                rates=sampling.sample_rates,
                salt=settings.judge_sample_salt,
                controller=self._controller,
            ),
            window_ms=settings.window_s * 1000,
            judges_one_turn=settings.judge_one_turn,
        )
        sanitizer = InputSanitizer(settings.get_attribute_keys(), config.redactor)
        return ActiveConfig(config=config, sampling=sampling, sanitizer=sanitizer, scorer=scorer)
