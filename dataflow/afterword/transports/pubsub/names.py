"""Resolves the settings to the full resource names of subscriptions and topics."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from afterword.config.settings import Settings
from afterword.errors import AfterwordError
from afterword.transports.registry import group_subscriptions_by_scheme
from afterword.transports.subscriptions import InputSubscription


def list_input_subscriptions(settings: Settings) -> list[InputSubscription]:
    """Return the Pub/Sub subscriptions among `AFTERWORD_*_SUBSCRIPTION`, with their full names."""
    return resolve_subscription_names(settings, group_subscriptions_by_scheme(settings).get("pubsub", []))


def resolve_subscription_names(
    settings: Settings, subscriptions: Iterable[InputSubscription]
) -> list[InputSubscription]:
    """Return `subscriptions` with full names. Raises `AfterwordError` if two have the same one."""
    resolved = [
        subscription
        if "/" in subscription.name
        else replace(subscription, name=_build_resource_name(settings, "subscriptions", subscription.name))
        for subscription in subscriptions
    ]
    for name, use_count in Counter(subscription.name for subscription in resolved).items():
        if use_count > 1:
            raise AfterwordError(
                f"{name} is named twice in AFTERWORD_*_SUBSCRIPTION: give each input a separate subscription"
            )
    return resolved


def get_redrive_subscription(settings: Settings) -> InputSubscription:
    """Return the subscription for re-drives. Its topic is separate, so no other consumer receives them."""
    return InputSubscription("redrive", get_output_subscription_name(settings, "redrive"), "")


def get_output_topic_name(settings: Settings, stream: str) -> str:
    """Return the full name of the topic that the rows of `stream` are published to."""
    return _build_resource_name(settings, "topics", settings.topic_prefix + stream)


def get_output_subscription_name(settings: Settings, stream: str) -> str:
    """Return the full name of the subscription to `stream` that `tail` and `redrive` read."""
    return _build_resource_name(settings, "subscriptions", settings.topic_prefix + stream)


def get_console_subscription_name(settings: Settings, stream: str) -> str:
    """Return the full name of the console's subscription to `stream`, which no other command consumes."""
    return _build_resource_name(settings, "subscriptions", f"{settings.topic_prefix}{stream}-console")


def _build_resource_name(
    settings: Settings, collection: Literal["topics", "subscriptions"], resource_id: str
) -> str:
    """Return the full name of `resource_id` in `settings.project`. Raises `AfterwordError` if it is unset."""
    if not settings.project:
        raise AfterwordError("AFTERWORD_PROJECT is not set: name the Google Cloud project")
    return f"projects/{settings.project}/{collection}/{resource_id}"
