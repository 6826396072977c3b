"""The steps that `run`, `embed` and `dry_run` share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from slidebench.errors import UserError, attempt_all, problems_of, raise_all
from slidebench.evaluation.encoders import Encoder, Resolver
from slidebench.evaluation.plan import Plan
from slidebench.evaluation.readiness import unseen_checkpoints
from slidebench.features.mode import Mode
from slidebench.models.weights import Checkpoint
from slidebench.slides.reader_choice import SlideReaders
from slidebench.tasks.loading import Task
from slidebench.tasks.suites import Suites

Item = TypeVar("Item")


def as_list(items: Sequence[Item] | str | Path, what: str) -> list[Item]:
    listed: list[Item] = [items] if isinstance(items, str | Path) else list(items)  # type: ignore[list-item]
    if not listed:
        raise UserError(f"Name at least one {what}.")
    return listed


def make_plans(
    resolver: Resolver,
    encoders: Sequence[str],
    tasks: Sequence[Path | str],
    data: Path | str | None,
    mode: Mode,
    prepare: Callable[[Plan], None],
    protocol: str | None = None,
) -> list[Plan]:
    """`prepare` adds the command's own checks. All problems found are raised together."""
    suites = Suites(tasks, resolver.registry)
    loaded = suites.load(encoders, data, resolver.cache)
    names = [task.spec.name for task in loaded]
    raise_all([f"Two tasks are called '{n}'. Rename one." for n in names if names.count(n) > 1])
    resolved = attempt_all(lambda task: resolver.encoders(encoders, task, protocol), loaded)
    resolver.refuse_unused()
    readers = SlideReaders.of(resolver.registry)

    def plan(pair: tuple[Task, list[Encoder]]) -> Plan:
        task, encoders = pair
        if mode == Mode.FAST:
            encoders = [encoder.named_fast() for encoder in encoders]
        prepare(made := Plan(task, encoders, resolver.cache, mode, readers))
        return made

    try:
        return suites.each(plan, zip(loaded, resolved, strict=True), lambda pair: pair[0].reference)
    except UserError as error:
        everyone = [encoder for group in resolved for encoder in group]
        models = [m for e in everyone for m in (e.model, *(i.model for i in e.inputs)) if m]
        raise_all(problems_of(error) + access_problems(unseen_checkpoints(models)))
        raise


def access_problems(checkpoints: Sequence[Checkpoint]) -> list[str]:
    try:
        attempt_all(Checkpoint.check, checkpoints)
    except UserError as error:
        return problems_of(error)
    return []
