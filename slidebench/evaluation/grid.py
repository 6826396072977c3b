"""This module turns --tune, and a protocol's default grid, into an encoder's candidates.

`tuning.py` chooses among them.
"""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from slidebench.errors import UserError, attempt_all, raise_all, suggest
from slidebench.grouping import grouped
from slidebench.models.model import Model
from slidebench.plugin.code import check_options
from slidebench.plugin.specs import CodeSpec, ProtocolSpec, SlideEncoderSpec
from slidebench.specs.option_text import like_default

MAX_CANDIDATES = 100


@dataclass(frozen=True)
class Axis:
    """An axis has the values to try for one option of one spec."""

    key: str
    """Options that one key names take each value together, as they do under --set."""
    option: str
    values: Sequence[Any]
    is_protocols: bool


@dataclass(frozen=True)
class Candidate:
    """A candidate is one point of a grid. Those with the same encoder's options share a `model`."""

    values: dict[str, Any]
    model: Model[SlideEncoderSpec]
    protocol: ProtocolSpec


class Tune:
    """This is the user's --tune. It notes which keys the run's specs have."""

    def __init__(self, tune: Mapping[str, Any] | None, settings: Collection[str]) -> None:
        if not isinstance(tune, Mapping | None):
            raise UserError("Write `tune` as a dict of lists, such as {'dropout': [0, 0.25]}.")
        self.values = dict(
            attempt_all(lambda pair: _listed(str(pair[0]), pair[1]), (tune or {}).items())
        )
        self._settings = settings
        self._tunable: set[str] = set()
        self._why_not: dict[str, str] = {}

    def axes(self, spec: CodeSpec, fixed: Collection[str]) -> Iterator[Axis]:
        """Yields the tuned options of a spec. The keys in its brackets stay `fixed`."""
        for option, default in spec.options.items():
            keys = keys_of(option, spec.name)
            self._tunable.update(keys)
            asked = [key for key in keys if key in self.values]
            if not asked or any(key in fixed for key in keys):
                continue
            key = asked[-1]
            if also_set := [other for other in keys if other in self._settings]:
                raise UserError(f"--set {also_set[0]} and --tune {key} are one option. Keep one.")
            values = [like_default(default, value, f"--tune {key}") for value in self.values[key]]
            # A 0 for 0.0 would have cache entries of its own.
            values = [default if value == default else value for value in values]
            yield Axis(key, option, values, isinstance(spec, ProtocolSpec))

    def exclude(self, spec: CodeSpec, why: str, *owners: str) -> None:
        """Notes why a spec's options cannot be tuned, in case a key names nothing else."""
        for option in spec.options:
            self._why_not |= dict.fromkeys(keys_of(option, spec.name, *owners), why)

    def refuse_unused(self) -> None:
        def why(key: str) -> str:
            if key in self._why_not:
                return f"{self._why_not[key]}. Compare its values as encoders: NAME[KEY=VALUE]."
            return f"nothing in this run has that option. {suggest(key, sorted(self._tunable))}"

        raise_all([f"--tune {key}: {why(key)}" for key in self.values if key not in self._tunable])


def keys_of(option: str, *names: str) -> list[str]:
    """Returns the keys that name an option. A later one is more specific, and wins."""
    return [option, *(f"{name}.{option}" for name in names)]


def default_axes(protocol: ProtocolSpec, given: Collection[str]) -> Iterator[Axis]:
    """Yields the protocol's `default_grid`, but for the options that a `given` key names."""
    for option, factors in protocol.default_grid.items():
        centre = protocol.options[option]
        is_given = any(key in given for key in keys_of(option, protocol.name))
        if isinstance(centre, int | float) and not is_given:
            # Rounded, 3 x 1e-4 shares its cache entries with --set learning_rate=3e-4.
            values = [
                centre if factor == 1 else float(f"{centre * factor:.6g}") for factor in factors
            ]
            yield Axis(option, option, values, is_protocols=True)


def candidates_of(
    model: Model[SlideEncoderSpec], protocol: ProtocolSpec, axes: Sequence[Axis]
) -> tuple[Candidate, ...]:
    """Returns every combination of the axes' values. The first has the first of each."""
    if not axes:
        return ()
    by_key = grouped(axes, lambda axis: axis.key)
    sizes = [len(same[0].values) for same in by_key.values()]
    if (count := math.prod(sizes)) > MAX_CANDIDATES:
        shape = " x ".join(f"{size} of {key}" for key, size in zip(by_key, sizes, strict=True))
        raise UserError(
            f"--tune gives {model.spec.name} {count:,} candidates ({shape}), and each is fitted in "
            f"every fold. The limit is {MAX_CANDIDATES}: try fewer values."
        )
    models: dict[str, Model[SlideEncoderSpec]] = {}
    candidates = []
    for positions in product(*map(range, sizes)):
        position = dict(zip(by_key, positions, strict=True))
        point = [(axis, axis.values[position[axis.key]]) for axis in axes]
        own = {axis.option: value for axis, value in point if not axis.is_protocols}
        if (name := json.dumps(own)) not in models:
            models[name] = _changed(model, own)
        options = protocol.options | {a.option: value for a, value in point if a.is_protocols}
        values = {axis.key: value for axis, value in point}
        candidates.append(
            Candidate(values, models[name], protocol.model_copy(update={"options": options}))
        )
    return tuple(candidates)


def as_tuned(problem: str, keys: Collection[str]) -> str:
    """A plugin's check speaks of --set, also where the value came from --tune."""
    for key in keys:
        problem = problem.replace(f"--set {key.rpartition('.')[2]}:", f"--tune {key}:")
    return problem


def _changed(model: Model[SlideEncoderSpec], changes: Mapping[str, Any]) -> Model[SlideEncoderSpec]:
    if not changes:
        return model
    spec = model.spec.model_copy(update={"options": {**model.spec.options, **changes}})
    try:
        check_options(spec.build, spec.options)
    except UserError as error:
        raise UserError(as_tuned(str(error), changes)) from error
    return replace(model, spec=spec)


def _listed(key: str, given: Any) -> tuple[str, list[Any]]:
    """Returns the values as plain JSON. NumPy's arrays and numbers are welcome."""
    try:
        listed = list(given) if isinstance(given, range) else given
        values = json.loads(json.dumps(listed, default=lambda x: x.tolist(), allow_nan=False))
    except (AttributeError, TypeError, ValueError):
        values = None
    if not isinstance(values, list) or "" in values:
        raise UserError(f"--tune {key} needs a list of values, as in {key}=V1,V2, not {given!r}.")
    if len(values) < 2:
        raise UserError(f"--tune {key} needs at least two values. To fix one, use --set.")
    if len(values) <= MAX_CANDIDATES and (twice := [v for v in values if values.count(v) > 1]):
        raise UserError(f"--tune {key} has {twice[0]!r} twice. Keep one.")
    return key, values
