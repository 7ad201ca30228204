"""The `AFTERWORD_` environment variables. The table in docs/settings.md is generated from `Settings`."""

import os
import re
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, create_model, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from afterword.errors import AfterwordError
from afterword.ingestion.registry import USER_FORMATS
from afterword.ingestion.sanitizer import AttributeKeys
from afterword.judge.provider import JudgeSettings
from afterword.judge.providers.registry import (
    CUSTOM_PROVIDER_PATTERN,
    DEFAULT_PROVIDER,
    PROVIDERS,
    ProviderSpec,
    get_provider_spec,
)
from afterword.model.cluster import SHARD_COUNT, Cluster, split_address
from afterword.model.limits import MAX_NAME_LENGTH

ENV_PREFIX: Final = "AFTERWORD_"

_TEN_YEARS_S: Final = 3650 * 86_400
_PUBSUB_ID_PATTERN: Final = r"[A-Za-z][\w.~+%-]{2,254}"
_SUBSCRIPTION_PATTERN: Final = re.compile(
    rf"(projects/[^/\s]+/subscriptions/)?{_PUBSUB_ID_PATTERN}", re.ASCII
)
# The variables that Kubernetes injects for a Service named `afterword` or `afterword-*`.
_KUBERNETES_VARIABLE_PATTERN: Final = re.compile(r"(\w+_)?(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_\w+)?)")


def _split_entries(text: str) -> list[tuple[str, str]]:
    """Split comma-separated `text` into (name, value) pairs: `a=1, b` gives [("a", "1"), ("", "b")]."""
    parts = (entry.rpartition("=") for entry in text.split(",") if entry.strip())
    return [(name.strip(), value.strip()) for name, _, value in parts]


def _parse_rates(value: object) -> object:
    """Parse a string of `name=rate` entries into a dict. Any other `value` is returned unchanged.

    Raises `ValueError` for an entry without a name, or a repeated name.
    """
    if not isinstance(value, str):
        return value
    rates = dict(entries := _split_entries(value))
    if "" in rates or len(rates) < len(entries):
        raise ValueError("should be name=rate pairs with unique names, like billing=0.04,howto=0.01")
    return rates


def _parse_subscriptions(value: object) -> object:
    """Parse a string of `[release=]subscription` entries into releases by subscription.

    Any other `value` is returned unchanged.
    An entry without a release gets `default`. Raises `ValueError` for an invalid or repeated name.
    """
    if not isinstance(value, str):
        return value
    entries = _split_entries(value)
    releases = {subscription: release or "default" for release, subscription in entries}
    for subscription in releases:
        if not _SUBSCRIPTION_PATTERN.fullmatch(subscription):
            raise ValueError(f"{subscription!r} is not a subscription's short or full name")
    if len(releases) < len(entries):
        raise ValueError("names a subscription twice")
    return releases


def is_valid_address(text: str) -> bool:
    """Return True if `text` is `host:port`, with a port from 1 to 65535."""
    return bool(re.fullmatch(r"[\w.:\[\]-]+:[1-9]\d{0,4}", text)) and split_address(text)[1] < 65_536


def _parse_peers(value: object) -> object:
    """Parse a string of `host:port` entries into a list. Any other `value` is returned unchanged.

    Raises `ValueError` for an invalid or repeated address, or for too many.
    """
    if not isinstance(value, str):
        return value
    peers = [peer for _, peer in _split_entries(value)]
    if not all(map(is_valid_address, peers)):
        raise ValueError("should be host:port pairs, separated by commas")
    if not len(set(peers)) == len(peers) <= SHARD_COUNT:
        raise ValueError(f"should be at most {SHARD_COUNT} addresses, all different")
    return peers


def _format_provider_names(predicate: Callable[[ProviderSpec], bool] = lambda _spec: True) -> str:
    """Return the names of the registered providers that satisfy `predicate`, as Markdown code spans."""
    return ", ".join(f"`{name}`" for name, spec in PROVIDERS.items() if predicate(spec))


_Peers = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_parse_peers)]
_Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
_Rate = Annotated[float, Field(ge=0, le=1)]
_Rates = Annotated[dict[str, _Rate], NoDecode, BeforeValidator(_parse_rates)]
_Subscriptions = Annotated[dict[str, _Name], NoDecode, BeforeValidator(_parse_subscriptions)]
_SUBSCRIPTION_FIELDS: Final[dict[str, Any]] = {
    f"{input_format.name}_subscription": (
        _Subscriptions,
        Field({}, description=input_format.subscription_help),
    )
    for input_format in USER_FORMATS
}
if TYPE_CHECKING:

    class _SubscriptionSettings(BaseSettings):
        """Has a field `<format>_subscription` for each input format."""
else:
    _SubscriptionSettings = create_model(
        "_SubscriptionSettings", __base__=BaseSettings, **_SUBSCRIPTION_FIELDS
    )


class Settings(_SubscriptionSettings):
    """The validated `AFTERWORD_` environment variables. A field's description is its text in the docs."""

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX,
        env_ignore_empty=True,
        frozen=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
    )

    project: str = Field("", pattern=r"^[^/\s]*$")
    """The Google Cloud project of the topics, and of subscriptions with short names"""
    topic_prefix: str = Field("afterword-", pattern=r"^[A-Za-z][A-Za-z0-9_.~+%-]{0,200}$")
    """Prepended to a stream's name to form its topic"""
    state_dir: Path | None = None
    """The state directory of `run`. Created if missing"""
    peers: _Peers = ()
    """For a [cluster](operating.md#several-machines): every process's `host:port`, separated by commas"""
    process_index: int = Field(0, ge=0)
    """This process's index in `PEERS`, from 0"""
    http_address: str = ""
    """For [metrics and probes](operating.md#monitoring), like `0.0.0.0:9464`. All peers use the same port"""
    evaluation_events: bool = False
    """Also send verdicts as [OpenTelemetry events](operating.md#monitoring)"""
    config: Path | None = None
    """A [TOML file](#the-config-file), with rubrics, checks and timed overrides"""
    agent_id: _Name = "agent"
    """The `agent_id` of every row"""
    deadline_s: int = Field(604_800, gt=0, le=_TEN_YEARS_S)
    """How long an activation waits for its outcome"""
    window_s: int = Field(3600, gt=0, le=_TEN_YEARS_S)
    """The length of a window. It cannot change once state exists"""
    settle_s: float = Field(30, ge=0.1, le=86_400)
    """The allowed out-of-orderness, and the idle time after which the watermark advances to the clock"""
    session_idle_s: float = Field(900, gt=0, le=_TEN_YEARS_S)
    """The idle time after which a session is closed"""
    baseline_release: str = ""
    """The release that the others are [compared](alerts.md) with. By default, the oldest that is serving"""
    trace_timeout_s: int = Field(21_600, gt=0, le=_TEN_YEARS_S)
    """How long after its last span an OpenTelemetry trace that has not ended is scored as `incomplete`"""
    session_attribute: _Name = "session_id"
    """The trace attribute that names the session"""
    release_attribute: _Name = "release"
    """The trace attribute that names the release"""
    slice_attribute: _Name = "slice"
    """The trace attribute that names the slice"""
    judge_provider: str = Field(
        DEFAULT_PROVIDER,
        description=f"{_format_provider_names()} or [`package.module:factory`](judge.md#your-own-provider)",
    )
    judge_region: str = Field(
        "",
        pattern=r"^[a-z0-9-]*$",
        description="The region in which the [provider](judge.md#providers) is called, like `europe-west1`. "
        f"Required by {_format_provider_names(lambda spec: 'region' in spec.required_settings)}",
    )
    judge_project: str = Field("", pattern=r"^[^/\s]*$")
    """The Google Cloud project in which the provider is called. By default, `PROJECT`"""
    judge_batches: bool = Field(
        False,
        description="Judge in [Message Batches](judge.md#batches), later and at half the price. "
        f"Supported by {_format_provider_names(lambda spec: spec.supports_batches)}",
    )
    judge_model: _Name = "claude-haiku-5-5"
    """The model of each rubric that sets none"""
    judge_key_file: Path | None = None
    """A file with the API key, instead of `ANTHROPIC_API_KEY`. Read for each call, so it can be rotated"""
    judge_sample_rate: _Rate = 1.0
    """The fraction of sessions that are judged"""
    judge_sample_rates: _Rates = {}
    """Rates by name, like `billing=0.04,howto=0.01`. A name is matched with the slice, then the scenario"""
    judge_one_turn: bool = False
    """Judge [one turn](judge.md#sampling) of each sampled session instead of every turn"""
    judge_sample_salt: str = ""
    """The salt of the sampling hash. A different salt selects a different sample"""
    judge_concurrency: int = Field(32, ge=1, le=1000)
    """The maximum number of calls in flight, across the cluster"""
    judge_queue_limit: int = Field(100_000, ge=1)
    """With more rows than this waiting for the judge, `run` [lowers the rates](judge.md#budget)"""
    judge_retry_s: float | None = Field(None, ge=0, le=86_400)
    """How long a failing call is retried: by default 900 in `run`, and 60 in `replay`"""
    judge_daily_budget_usd: float = Field(10, ge=0)
    """The [spending limit](judge.md#budget) for a UTC day"""
    console_token: str = Field("", repr=False)
    """The [console's](console.md#access) password, of 16 characters or more. Required except on loopback"""
    console_retention_days: int = Field(30, ge=1, le=3650)
    """How long the console [retains](console.md#the-store) the rows that it reads from subscriptions"""

    @field_validator("judge_provider")
    @classmethod
    def _validate_provider_name(cls, name: str) -> str:
        """Reject a `name` that is neither registered nor of the form `package.module:factory`."""
        if name not in PROVIDERS and not CUSTOM_PROVIDER_PATTERN.fullmatch(name):
            raise ValueError(f"should be {', '.join(PROVIDERS)} or package.module:factory")
        return name

    @field_validator("judge_region", "judge_project", "judge_model", "judge_key_file")
    @classmethod
    def _validate_required_setting(cls, value: object, info: ValidationInfo) -> object:
        """Reject an empty `value` for a setting that the selected provider requires."""
        name = (info.field_name or "").removeprefix("judge_")
        required_settings = get_provider_spec(info.data.get("judge_provider", "")).required_settings
        fallback = info.data.get(name)  # `judge_project` defaults to `project`.
        if name in required_settings and not (value or fallback):
            raise ValueError(required_settings[name])
        return value

    @field_validator("judge_batches")
    @classmethod
    def _validate_batch_support(cls, use_batches: bool, info: ValidationInfo) -> bool:
        """Reject `use_batches` if the selected provider has no batch API."""
        provider = info.data.get("judge_provider", "")
        if use_batches and not get_provider_spec(provider).supports_batches:
            supported = " or ".join(name for name, spec in PROVIDERS.items() if spec.supports_batches)
            raise ValueError(f"needs AFTERWORD_JUDGE_PROVIDER={supported}: {provider} has no Message Batches")
        return use_batches

    @field_validator("http_address")
    @classmethod
    def _validate_http_address(cls, address: str) -> str:
        """Reject a non-empty `address` that is not `host:port`."""
        if address and not is_valid_address(address):
            raise ValueError("should be host:port, like 0.0.0.0:9464")
        return address

    @property
    def max_out_of_order_ms(self) -> int:
        """`settle_s` in milliseconds."""
        return round(self.settle_s * 1000)

    def get_subscriptions(self) -> dict[str, dict[str, str]]:
        """Return, for each input format, the default release of each of its subscriptions."""
        return {
            input_format.name: getattr(self, f"{input_format.name}_subscription")
            for input_format in USER_FORMATS
        }

    def get_attribute_keys(self) -> AttributeKeys:
        """Return the names of the trace attributes for the session, the release and the slice."""
        return AttributeKeys(self.session_attribute, self.release_attribute, self.slice_attribute)

    def get_judge_settings(self) -> JudgeSettings:
        """Return the settings from which the judge's provider and executor are created."""
        return JudgeSettings(
            provider=self.judge_provider,
            model=self.judge_model,
            key_file=self.judge_key_file,
            project=self.judge_project or self.project,
            region=self.judge_region,
            use_batches=self.judge_batches,
            retry_s=self.judge_retry_s,
        )

    def get_provider_spec(self) -> ProviderSpec:
        """Return the capabilities of the provider that `judge_provider` selects."""
        return get_provider_spec(self.judge_provider)

    def require_state_dir(self) -> Path:
        """Return `state_dir`. Raises `AfterwordError` if it is not set."""
        if self.state_dir is None:
            raise AfterwordError("AFTERWORD_STATE_DIR is not set: set it to a persistent directory")
        return self.state_dir

    def get_cluster(self) -> Cluster:
        """Return the cluster of `peers`. Raises `AfterwordError` if another setting conflicts with it."""
        cluster = Cluster(self.peers if len(self.peers) > 1 else (), self.process_index)
        if cluster.index >= cluster.size:
            raise AfterwordError(f"AFTERWORD_PROCESS_INDEX must be below {cluster.size}, the number of peers")
        self.validate_concurrency(cluster.size)
        return cluster

    def validate_concurrency(self, process_count: int) -> None:
        """Raise `AfterwordError` if `judge_concurrency` is less than `process_count`."""
        if self.judge_concurrency < process_count:
            raise AfterwordError(
                f"AFTERWORD_JUDGE_CONCURRENCY must be at least {process_count}, the number of processes"
            )


def load_settings() -> Settings:
    """Read the settings from the environment. Raises `AfterwordError` for an unknown or invalid variable."""
    _reject_unknown_variables()
    try:
        return Settings()
    except ValidationError as errors:
        error = errors.errors()[0]
        variable = f"{ENV_PREFIX}{str(error['loc'][0]).upper()}"
        reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
        raise AfterwordError(f"{variable}: {error['input']!r} {reason}") from None


def _reject_unknown_variables() -> None:
    """Raise `AfterwordError`, with the closest setting, for an `AFTERWORD_` variable that is no setting."""
    setting_names = [name.upper() for name in Settings.model_fields]
    for variable in os.environ:
        if not variable.upper().startswith(ENV_PREFIX):
            continue
        name = variable.upper().removeprefix(ENV_PREFIX)
        if name not in setting_names and not _KUBERNETES_VARIABLE_PATTERN.fullmatch(name):
            matches = get_close_matches(name, setting_names, 1)
            suggestion = f": did you mean {ENV_PREFIX}{matches[0]}?" if matches else ""
            raise AfterwordError(f"{variable} is not a setting{suggestion}")
