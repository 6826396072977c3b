"""This module holds what all specs share: a frozen base class, and types for their fields."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

AlterationKind = Literal["mutation", "amplification", "deletion", "fusion"]
LabelKind = Literal["classes", "biomarkers", "regression", "survival"]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[
    tuple[Text, ...], BeforeValidator(lambda texts: [texts] if isinstance(texts, str) else texts)
]
AnyCase = BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def short_for(key: str) -> BeforeValidator:
    """Lets a bare value stand for `{key: value}`."""

    def expanded(value: Any) -> Any:
        return {key: value} if isinstance(value, str | list) else value

    return BeforeValidator(expanded)


def _as_reference(code: Any) -> Any:
    return f"{code.__module__}:{code.__qualname__}" if callable(code) else code


Code = Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$"), BeforeValidator(_as_reference)]
"""`module:attribute`. A top-level function or class may be given in its place."""
