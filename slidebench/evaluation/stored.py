"""A result's task and encoder, resolved again and checked against its record."""

import csv
from contextlib import AbstractContextManager, chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from slidebench.cache.keys import key_of
from slidebench.cache.store import Cache
from slidebench.cohort.design import Design
from slidebench.cohort.records import Exclusion
from slidebench.commands.run import plan_scoring
from slidebench.errors import UserError, abbreviate
from slidebench.evaluation.encoders import Resolver
from slidebench.evaluation.plan import Plan
from slidebench.evaluation.readiness import fetch_all, unseen_checkpoints
from slidebench.features.bags import BagMetadata
from slidebench.features.embeddings import Inputs
from slidebench.features.extracted import Extracted
from slidebench.features.mode import Mode
from slidebench.files import as_written
from slidebench.results.reading import read_record
from slidebench.results.record import EXCLUDED_FILE, REQUEST_FILE, RESULT_FILE, TISSUE, ResultRecord
from slidebench.results.request import Request
from slidebench.results.resamples import design_digest
from slidebench.slides.known import FIRST_TISSUE_RULE, TISSUE_RULE


@dataclass(frozen=True)
class StoredResult:
    folder: Path
    record: ResultRecord
    request: Request
    excluded: list[Exclusion]

    @classmethod
    def read(cls, given: Path) -> Self:
        folder = _only_result_in(given).absolute()
        try:
            with (folder / EXCLUDED_FILE).open(encoding="utf-8", newline="") as file:
                _, *rows = csv.reader(file)
            return cls(
                folder,
                read_record(folder / RESULT_FILE),
                Request.model_validate_json((folder / REQUEST_FILE).read_bytes()),
                [Exclusion(*map(as_written, row)) for row in rows],
            )
        except (OSError, ValidationError, ValueError, TypeError) as error:
            raise UserError(f"The result in {folder} is damaged. Run it again.") from error

    def where_it_ran(self) -> AbstractContextManager[None]:
        if not Path(self.request.folder).is_dir():
            raise UserError(
                f"This result was made in {self.request.folder}, which is gone. If it has moved, "
                f"write its new place as `folder` in {self.folder / REQUEST_FILE}."
            )
        return chdir(self.request.folder)

    def plan(self, cache: Cache) -> Plan:
        """Without the slides that the run left out, even if they could be read now."""
        asked = self.request
        resolver = Resolver(cache, asked.plugins, asked.weights, asked.options)
        mode = Mode.of(asked.exact, asked.fast)
        (plan,) = plan_scoring(
            resolver, asked.encoder, asked.task, asked.data, asked.protocol, mode, asked.seed
        )
        known = {(each.slide, each.reason) for each in plan.cohort.excluded}
        plan.cohort = plan.cohort.without(
            [e for e in self.excluded if (e.slide, e.reason) not in known]
        )
        for source in plan.extracted:
            stated = (made.precision for made in self.record.features if made.input == source.name)
            source.precision, source.replaces_odd_ones = next(stated, None), False
            groups = asked.arithmetic.get(source.name, {}).items()
            source.earlier_arithmetic = {slide: how for how, slides in groups for slide in slides}
        return plan

    def checked_design(self, plan: Plan) -> tuple[Design, list[str]]:
        """With each unit's feature key. Nothing is extracted to find a change."""
        fetch_all(unseen_checkpoints(plan.models))
        plan.fingerprint(all_slides=True)
        plan.use_tissue_rule(TISSUE_RULE if TISSUE in self.record.digests else FIRST_TISSUE_RULE)
        design = plan.design(self.request.seed)
        digests = {
            design_digest(target, design, cohort)
            for target in design.targets
            for cohort in (None, *target.cohorts)
        }
        if not digests.issuperset(self.request.designs or (s.design for s in self.record.scores)):
            raise self.changed("The task's patients, labels or splits")
        sources = plan.sources_of(plan.encoders[0])
        metadata = [
            {slide: BagMetadata(source.key(slide), 0, 0, False) for slide in plan.slide_ids}
            if isinstance(source, Extracted)
            else plan.metadata[source]
            for source in sources
        ]
        keys = Inputs(sources, metadata, design.units).keys
        if key_of(keys) != self.record.digests["features"]:
            raise self.changed("The slides, masks, features or a tile encoder's weights or code")
        return design, keys

    def check_encoder(self, states: list[str]) -> None:
        if key_of(states) != self.record.digests["encoder"]:
            raise self.changed("The slide encoder's weights, code or pretraining data")

    def changed(self, what: str) -> UserError:
        return UserError(
            f"{what} have changed since the result in {self.folder} was made, so a picture would "
            "not show the model that was scored. Put them back, or run it again."
        )


def _only_result_in(given: Path) -> Path:
    if (given / REQUEST_FILE).is_file():
        return given
    if (given / RESULT_FILE).is_file():
        raise UserError(
            f"{given} has no {REQUEST_FILE}: it is a baseline without an encoder, or a published "
            "copy. Name the folder that `run` wrote for an encoder."
        )
    found = [
        file.parent
        for depth in (1, 2, 3)
        for file in sorted(given.glob("[!.]*/" * depth + REQUEST_FILE))
    ]
    if len(found) > 1:
        raise UserError(f"{given} holds {len(found)} results. Name one: {abbreviate(found)}.")
    if not found:
        raise UserError(f"{given} holds no result. Name a folder that `run` wrote.")
    return found[0]
