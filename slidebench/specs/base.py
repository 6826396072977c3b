"""This module holds what all specs share: a frozen base class, and types for their fields."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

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
