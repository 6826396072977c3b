"""This module joins a cohort's slides to the samples of a genomics study."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.identity import NO_SIGN
from slidebench.cohort.records import Cohort, Exclusion, Record
from slidebench.errors import UserError
from slidebench.genomics.genes import current_symbol
from slidebench.genomics.panels import panel_genes
from slidebench.genomics.study import Study, read_study
from slidebench.genomics.tcga import sample_key
from slidebench.plugin.interface import UNKNOWN, Profile
from slidebench.specs.task import TaskSpec


class Genomics:
    """This is a task's study, with the panels that its split names."""

    def __init__(self, task: TaskSpec, folder: Path) -> None:
        self.folder = folder
        split = task.split
        named = [*split.pretrain, *split.train, *filter(None, [split.new]), *split.simulated_panels]
        self.panels = {name: panel_genes(name, folder) for name in named}
        asked = [target.gene for target in task.targets if target.gene] or task.genes
        genes = self.genes_of(*self.panels) if self.panels else asked or None
        self.study = read_study(folder, genes, task.intragenic_fusions)
        self._notes = list(self.study.notes)
        if split.simulated_panels:
            self.study = self._with_simulated_panels(split.simulated_panels)
        spelling = {name.casefold(): name for name in reversed(named)}
        panels = [panel and spelling.get(panel.casefold(), panel) for panel in self.study.panels]
        self.study = replace(self.study, panels=panels)
        self.row_of = {sample: row for row, sample in enumerate(self.study.samples)}

    def join(self, task: TaskSpec, cohort: Cohort) -> Cohort:
        """Returns the slides of the one sample that stands for each unit."""
        cohort = self.link(task, cohort)
        if task.split.new:
            cohort = self._keep_panels(cohort, [*task.split.older, task.split.new])
        return self._keep_one_sample_each(cohort, task.split.new)

    def genes_of(self, *panels: str) -> frozenset[str]:
        return frozenset().union(*(self.panels[name] for name in panels))

    def row(self, record: Record) -> int:
        return self.row_of[str(record.sample)]

    def altered(self, gene: str, kinds: Collection[str]) -> NDArray[np.int8]:
        """Returns each sample's call. A negative needs every measured alteration to be known."""
        symbol, study = current_symbol(gene), self.study
        calls = study.calls[
            :, [b.gene == symbol and (not kinds or b.kind in kinds) for b in study.biomarkers]
        ]
        calls = calls[:, (calls != UNKNOWN).any(axis=0)]
        is_negative = (calls == 0).all(axis=1) & bool(calls.size)
        is_positive = (calls == 1).any(axis=1)
        return np.select([is_positive, is_negative], [1, 0], UNKNOWN).astype(np.int8)

    def profile(self, record: Record, visible: frozenset[str] | None) -> Profile:
        study, row = self.study, self.row(record)
        found = (study.biomarkers[column] for column in np.flatnonzero(study.calls[row] == 1))
        return Profile(
            biomarkers=tuple(b for b in found if visible is None or b.gene in visible),
            changes=tuple(c for c in study.changes[row] if visible is None or c[0] in visible),
            cancer_type=study.cancer_types[row] or record.traits.get("stratum"),
            panel=study.panels[row],
            sample_type=study.sample_types[row],
        )

    def _keep_one_sample_each(self, cohort: Cohort, newest: str | None) -> Cohort:
        """A patient's samples differ in their alterations, so one has to stand for the patient:
        on the newest panel, with the most genes known, from the primary tumour."""
        unknown = (self.study.calls == UNKNOWN).sum(axis=1).tolist()
        cohort = cohort.without(
            Exclusion(record.slide, "sample was not profiled")
            for record in cohort.records
            if unknown[self.row(record)] == len(self.study.biomarkers)
        )

        def rank(record: Record) -> tuple[bool, int, bool, str]:
            row = self.row(record)
            is_primary = (self.study.sample_types[row] or "").casefold().startswith("primary")
            return (
                self.study.panels[row] != newest,
                unknown[row],
                not is_primary,
                str(record.sample),
            )

        chosen = {r.unit: r.sample for r in sorted(cohort.records, key=rank, reverse=True)}
        others = (record for record in cohort.records if record.sample != chosen[record.unit])
        return cohort.without(
            Exclusion(r.slide, "another sample stands for the patient") for r in others
        )

    def _keep_panels(self, cohort: Cohort, names: list[str]) -> Cohort:
        present = {self.study.panels[self.row(record)] for record in cohort.records}
        notes = [f"No patient is on the panel {name}." for name in names if name not in present]
        others = (r for r in cohort.records if self.study.panels[self.row(r)] not in names)
        cohort = cohort.without(Exclusion(r.slide, "on none of the split's panels") for r in others)
        return cohort.with_notes(*notes)

    def link(self, task: TaskSpec, cohort: Cohort) -> Cohort:
        """Gives each record its sample, and leaves out those that have none."""
        samples_of = defaultdict(list)
        for sample, patient in zip(self.study.samples, self.study.patients, strict=True):
            samples_of[patient].append(sample)

        names_patient, names_sample = task.names("patient"), task.names("sample")

        def linked(record: Record) -> Record:
            sample = sample_key(record.sample or record.slide)
            only = samples_of.get(record.patient, [])
            if not names_sample and sample == record.slide and len(only) == 1:
                sample = sample if sample in self.row_of else only[0]
            if sample not in self.row_of:
                return replace(record, sample=None)
            patient = record.patient if names_patient else self.study.patients[self.row_of[sample]]
            unit = patient if task.unit == "patient" else record.slide
            return replace(record, sample=sample, patient=patient, unit=unit)

        before = cohort.records
        cohort = replace(cohort, records=[linked(record) for record in before])
        lost = [old for old, new in zip(before, cohort.records, strict=True) if new.sample is None]
        if (len(before) - len(lost)) * 2 < min(len(before), len(self.row_of)):
            raise UserError(
                f"{len(lost)} of {len(before)} slides match no sample in {self.folder}. The table "
                f"has, for example, '{lost[0].sample or lost[0].slide}', and the study "
                f"'{self.study.samples[0]}'. Name the samples' column with `columns.sample`."
            )
        cohort = cohort.without(Exclusion(r.slide, "no sample in the study") for r in lost)
        owners: dict[str, str] = {}
        for record in cohort.records:
            theirs = self.study.patients[self.row(record)]
            if owners.setdefault(theirs, record.patient) != record.patient:
                raise UserError(
                    f"{record.place}: '{owners[theirs]}' and '{record.patient}' are one patient, "
                    f"'{theirs}', in {self.folder}. Give them one ID."
                )
        if not names_patient:
            self._check_studys_patients(before, cohort)
        # A study with no clinical file has only its samples' IDs for patients.
        tells = (self.study.patients[self.row(r)] != r.sample for r in cohort.records)
        if cohort.slides_are_patients and any(tells):
            notes = [note for note in cohort.notes if note != NO_SIGN]
            cohort = replace(cohort, slides_are_patients=False, notes=notes)
        return cohort.with_notes(*self._notes)

    def _check_studys_patients(self, listed: Sequence[Record], cohort: Cohort) -> None:
        """The study's patients have taken the place of those that the table showed."""
        shown = {record.slide: record.patient for record in listed}
        firsts: dict[str, Record] = {}
        for record in cohort.records:
            if (first := firsts.setdefault(shown[record.slide], record)).patient != record.patient:
                raise UserError(
                    f"{first.place} and {record.place} are one patient, '{shown[record.slide]}', "
                    f"but two in {self.folder}. Name the table's `patient` under `columns`."
                )

    def _with_simulated_panels(self, shares: dict[str, float]) -> Study:
        """Each exome is dealt a panel by its patient's ID, and loses what the panel lacks."""
        study, names = self.study, list(shares)
        edges = np.cumsum(list(shares.values())) / sum(shares.values())
        panels, calls, changes = list(study.panels), study.calls.copy(), list(study.changes)
        off = {n: [b.gene not in self.panels[n] for b in study.biomarkers] for n in names}
        exomes = [row for row, panel in enumerate(panels) if panel is None]
        for row in exomes:
            draw = int.from_bytes(hashlib.sha256(study.patients[row].encode()).digest()[:6]) / 2**48
            panels[row] = name = names[int(np.searchsorted(edges, draw))]
            calls[row, off[name]] = UNKNOWN
            changes[row] = tuple(c for c in changes[row] if c[0] in self.panels[name])
        if exomes:
            self._notes.append(f"The panels of {len(exomes)} exomes are simulated by masking.")
        return replace(study, panels=panels, calls=calls, changes=changes)
