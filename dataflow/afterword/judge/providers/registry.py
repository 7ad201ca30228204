"""The registry of judge providers. Other modules read a provider's `ProviderSpec`, never its name."""

import re
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Final, cast

from msgspec import Struct

from afterword.errors import AfterwordError
from afterword.judge.provider import BatchClient, JudgeSettings, Provider

CUSTOM_PROVIDER_PATTERN: Final = re.compile(r"[\w.]+:[\w.]+")


class ProviderSpec(Struct, frozen=True, kw_only=True):
    """A provider's factories and capabilities.

    A factory is the `module:name` of a callable that takes `JudgeSettings`. It is imported only when it is
    used, because provider SDKs are slow to import.
    """

    factory: str
    """Creates the `Provider`."""
    batch_client_factory: str | None = None
    """Creates the `BatchClient`. None if the provider has no batch API."""
    is_free: bool = False
    """Calls cost nothing, so no budget applies and verdicts are not reused."""
    is_stub: bool = False
    """Scores come from a fixed rule and do not measure quality, which commands warn about."""
    fixed_model: str | None = None
    """If set, it replaces the model of every rubric."""
    requires_price: bool = False
    """Costs are computed from token prices, so a rubric whose model has no known price is refused."""
    required_settings: Mapping[str, str] = {}
    """The error message for each field of `JudgeSettings` that must not be empty."""

    @property
    def supports_batches(self) -> bool:
        """Whether `AFTERWORD_JUDGE_BATCHES` may be set."""
        return self.batch_client_factory is not None


DEFAULT_PROVIDER: Final = "anthropic"
PROVIDERS: Final = {
    "anthropic": ProviderSpec(
        factory="afterword.judge.providers.anthropic:AnthropicProvider",
        batch_client_factory="afterword.judge.providers.anthropic_batches:AnthropicBatchClient",
        requires_price=True,
    ),
    "vertex": ProviderSpec(
        factory="afterword.judge.providers.vertex:VertexProvider",
        requires_price=True,
        required_settings={
            "region": "should name the region that transcripts may be sent to, like europe-west1",
            "project": "should name a project for Vertex AI, unless AFTERWORD_PROJECT does",
        },
    ),
    "offline": ProviderSpec(
        factory="afterword.judge.providers.offline:create_offline_provider",
        is_free=True,
        is_stub=True,
        fixed_model="offline",
    ),
}
_CUSTOM_PROVIDER: Final = ProviderSpec(factory=f"{__name__}:_create_custom_provider")


def get_provider_spec(name: str) -> ProviderSpec:
    """Return the spec of the provider `name`. An unregistered name is a user's `package.module:factory`."""
    return PROVIDERS.get(name, _CUSTOM_PROVIDER)


def create_provider(settings: JudgeSettings) -> Provider:
    """Import and create the provider that `settings` names. Raises `AfterwordError` if that fails."""
    return cast(Provider, resolve_name(get_provider_spec(settings.provider).factory)(settings))


def create_batch_client(settings: JudgeSettings) -> BatchClient:
    """Import and create the batch client of the provider that `settings` names, which must have one.

    Raises `AfterwordError` if the provider has no batch API.
    """
    if not (factory := get_provider_spec(settings.provider).batch_client_factory):
        raise AfterwordError(f"{settings.provider} has no batch API: unset AFTERWORD_JUDGE_BATCHES")
    return cast(BatchClient, resolve_name(factory)(settings))


def _create_custom_provider(settings: JudgeSettings) -> Provider:
    """Call the user's factory `settings.provider` without arguments, and validate its result."""
    setting = f"AFTERWORD_JUDGE_PROVIDER={settings.provider}"
    try:
        provider = resolve_name(settings.provider)()
    except Exception as error:
        raise AfterwordError(f"{setting} failed to load: {type(error).__name__}: {error}") from error
    if not (isinstance(provider, Provider) and isinstance(provider.model, str) and provider.batch_size >= 1):
        raise AfterwordError(f"{setting} must return an object with `model`, `batch_size` and `judge`")
    return provider
