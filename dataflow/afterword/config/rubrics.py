"""Parses the `[rubrics.<key>]` tables of the config file."""

from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal

import msgspec
from msgspec import Meta, Struct

from afterword.judge.providers.registry import ProviderSpec
from afterword.model.prices import Price, get_list_price
from afterword.scoring import prompts
from afterword.scoring.rubric import SCALES, Rubric, build_rubric_scorer
from afterword.scoring.state import Subject

BUILT_IN_RUBRICS: Final[dict[str, tuple[Subject, str]]] = {
    "outcome": ("outcome", prompts.OUTCOME_SYSTEM_PROMPT),
    "response": ("turn", prompts.RESPONSE_SYSTEM_PROMPT),
}
"""The subject and the system prompt of each built-in rubric."""


class _RubricConfig(Struct, forbid_unknown_fields=True):
    """A `[rubrics.<key>]` table."""

    criteria: Annotated[str, Meta(pattern=r"\S", max_length=100_000)] | None = None
    judges: Subject | None = None
    scale: Literal["1-5", "pass/fail"] = "1-5"
    scorer: str | None = None
    model: Annotated[str, Meta(pattern=r"^\S{1,200}$")] | None = None
    effort: Literal["low", "medium", "high"] | None = None
    slices: Annotated[frozenset[str], Meta(min_length=1)] | None = None


def parse_rubric(
    key: str, fields: dict[str, Any], provider: ProviderSpec, default_model: str, prices: Mapping[str, Price]
) -> Rubric:
    """Build the rubric `key` from the `fields` of its table. Raises `ValueError` if they are invalid.

    `prices` are the config file's prices by model, which take precedence over list prices.
    """
    config = msgspec.convert(fields, _RubricConfig)
    scorer_name, scale = config.scorer or key, SCALES[config.scale]
    subject, system_prompt = BUILT_IN_RUBRICS.get(key) or BUILT_IN_RUBRICS.get(scorer_name, ("turn", ""))
    if config.criteria:
        subject = config.judges or subject
        system_prompt = prompts.build_system_prompt(subject, config.criteria, scale.description)
    elif not system_prompt or config.judges or "scale" in fields:
        raise ValueError("needs criteria")

    model = config.model or default_model
    if config.effort and model.startswith("claude-haiku-4-5"):
        raise ValueError(f"{model} takes no effort")
    model = provider.fixed_model or model
    price = prices.get(model) or get_list_price(model)
    if price is None and provider.requires_price:
        raise ValueError(
            f'the price of {model} is not known: in AFTERWORD_CONFIG, give [prices."{model}"] its input and '
            "output, in USD per million tokens"
        )
    scorer = build_rubric_scorer(
        name=scorer_name,
        subject=subject,
        system_prompt=system_prompt,
        scale=scale,
        model=model,
        effort=config.effort,
    )
    return Rubric(
        key=key,
        scorer=scorer,
        subject=subject,
        system_prompt=system_prompt,
        scale=scale,
        effort=config.effort,
        slices=config.slices,
        price=price,
    )
