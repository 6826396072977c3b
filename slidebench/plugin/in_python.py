"""This module turns what is given from Python, such as an `nn.Module`, into specs for a registry.

Code without a file gets a name in the module `LIVE`, and a `version` that digests its content.
"""

import inspect
import re
import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import ValidationError

from slidebench.errors import UserError
from slidebench.plugin.code import load_code
from slidebench.plugin.content import content_digest
from slidebench.plugin.local import code_of
from slidebench.plugin.specs import SlideEncoderSpec
from slidebench.specs.base import LIVE
from slidebench.terminal import log

SpecT = TypeVar("SpecT")

_TRIAL_WIDTH = 64


def is_live(reference: str) -> bool:
    return reference.partition(":")[0] == LIVE.__name__


def is_module(value: object) -> bool:
    """Tells whether this is a subclass of `nn.Module`, or an instance of one."""
    torch = sys.modules.get("torch")
    kind = value if isinstance(value, type) else type(value)
    return torch is not None and issubclass(kind, torch.nn.Module)


def with_content_version(spec: SpecT) -> SpecT:
    """Returns the spec, changed so that an edit to code that has no file changes its cache key."""
    given: Any = spec
    changes: dict[str, Any] = {}
    if pretrain := getattr(spec, "pretrain", None):
        changes["pretrain"] = with_content_version(pretrain)
    if any(map(_has_no_file, (references := code_of(spec)).values())):
        code = {field: load_code(reference) for field, reference in references.items()}
        changes["version"] = digest = content_digest((given.version, code))
        for field, function in code.items():
            setattr(LIVE, f"{field}_{digest}", function)
            changes[field] = f"{LIVE.__name__}:{field}_{digest}"
    return given.model_copy(update=changes) if changes else spec


def slide_encoder_of(module: Any, name: str | None) -> SlideEncoderSpec:
    """A class with parameters is trained from scratch. An instance is taken as it is."""
    is_class = isinstance(module, type)
    name = name or re.sub(r"\W", "_", (module if is_class else type(module)).__name__)
    fields = _class_fields(module, name) if is_class else _instance_fields(module, name)
    try:
        return SlideEncoderSpec(name=name, **fields)
    except ValidationError as error:
        raise UserError(f"'{name}' cannot name an encoder. Use letters, digits and -.") from error


@dataclass(frozen=True)
class _Copies:
    """Each build is a copy, so that training changes neither the user's module nor a later fold."""

    module: Any

    def __call__(self, _widths: object) -> Any:
        return deepcopy(self.module)


@dataclass(frozen=True)
class _Builder:
    """This passes a class as many of `widths` and `outputs` as it takes."""

    kind: Callable[..., Any]
    count: int

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.kind(*arguments[: self.count], **options)


def _has_no_file(reference: str) -> bool:
    name = reference.partition(":")[0]
    # A script or a notebook has no `__spec__`, and one that is run with -m has another's.
    is_loose = name in sys.modules and getattr(sys.modules[name], "__spec__", None) is None
    return name == "__main__" or is_loose


def _instance_fields(module: Any, name: str) -> dict[str, Any]:
    if "outputs" in inspect.signature(type(module).__init__).parameters:
        raise UserError(f"{name} has its own head, which each split must train. Give its class.")
    try:
        frozen = deepcopy(module).cpu().float()
    except Exception as error:
        raise UserError(f"{name} cannot be copied ({error}). Give its class instead.") from error
    if any(True for _ in frozen.parameters()):
        log.warning(
            "%s is used with the weights that it has now, and nothing checks whom they have seen. "
            "To train it inside each split, give its class.",
            name,
        )
    for parameter in frozen.parameters():
        parameter.grad = None
    return {"build": _Copies(frozen.eval())}


def _class_fields(kind: Any, name: str) -> dict[str, Any]:
    _, *listed = inspect.signature(kind.__init__).parameters.values()
    named = [p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    passed = [p.name for p in named if p.default is p.empty or p.name in ("widths", "outputs")]
    is_in_order = passed == [p.name for p in named[: len(passed)]]
    if not is_in_order or passed not in ([], ["widths"], ["widths", "outputs"]):
        raise UserError(
            f"{name} takes ({', '.join(passed)}). A slide encoder's class takes `widths`, the list "
            "of its tile features' widths, and then `outputs` if it has its own head. Give its "
            "other arguments defaults, or write a SlideEncoderSpec."
        )
    plain = (p for p in named[len(passed) :] if type(p.default) in (bool, int, float, str))
    options = {p.name: p.default for p in plain if p.default not in (float("inf"), -float("inf"))}
    fields = {"build": _Builder(kind, len(passed)), "options": options}
    if "outputs" in passed:
        return fields | {"has_head": True}
    if _has_parameters(_Builder(kind, len(passed))):
        return fields | {"from_scratch": True, "protocol": "finetune"}
    return fields


def _has_parameters(build: _Builder) -> bool:
    import torch

    try:
        with torch.random.fork_rng(devices=[]):
            return any(True for _ in build([_TRIAL_WIDTH]).parameters())
    except Exception:  # It may need other widths. If it is faulty, the run will say so.
        return True
