"""This module holds what all specs share: a frozen base class, and types for their fields."""

import sys
import uuid
from types import ModuleType
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

AlterationKind = Literal["mutation", "amplification", "deletion", "fusion"]
LabelKind = Literal["classes", "biomarkers", "regression", "survival"]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[
    tuple[Text, ...], BeforeValidator(lambda texts: [texts] if isinstance(texts, str) else texts)
]
AnyCase = BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)
LIVE = sys.modules.setdefault("slidebench_live", ModuleType("slidebench_live"))
"""This module gives a name to code that cannot be imported, such as a notebook's."""


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def short_for(key: str) -> BeforeValidator:
    """Lets a bare value stand for `{key: value}`."""

    def expanded(value: Any) -> Any:
        return {key: value} if isinstance(value, str | list) else value

    return BeforeValidator(expanded)


def _as_reference(code: Any) -> Any:
    if not callable(code):
        return code
    module, name = getattr(code, "__module__", ""), getattr(code, "__qualname__", "")
    # A notebook may give the name to another class before the spec is used.
    if name and module != "__main__" and _attribute(sys.modules.get(module), name) == code:
        return f"{module}:{name}"
    setattr(LIVE, alias := f"code_{uuid.uuid4().hex}", code)
    return f"{LIVE.__name__}:{alias}"


def _attribute(owner: object, name: str) -> object:
    for part in name.split("."):
        owner = getattr(owner, part, None)
    return owner


Code = Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$"), BeforeValidator(_as_reference)]
"""`module:attribute`. A function or class may be given in its place."""
