"""For one type of data: which samples were assayed, and with which panel."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from slidebench.errors import UserError
from slidebench.genomics.layout import Content, DataFile, Layout
from slidebench.genomics.panels import Panels
from slidebench.genomics.samples import Sample
from slidebench.genomics.tcga import sample_key
from slidebench.genomics.text import Table, clean

_PANEL_BY_SUFFIX = {
    "-IM3": "IMPACT341",
    "-IM5": "IMPACT410",
    "-IM6": "IMPACT468",
    "-IM7": "IMPACT505",
}
_EVERY_GENE = frozenset({"WES", "WXS", "WGS", "WXS/WGS"})


class Assay(NamedTuple):
    panel: str | None
    """None covers every gene."""
    is_done: bool


class Coverage:
    def __init__(self, layout: Layout, samples: Sequence[Sample], panels: Panels) -> None:
        self._layout, self._samples, self._panels = layout, samples, panels
        self._matrix: dict[str, dict[str, str]] = {}
        if file := layout.find(Content.PANEL_MATRIX):
            table = Table(file.path)
            profiles = [name.casefold() for name in table.header if name.upper() != "SAMPLE_ID"]
            self._matrix = {profile: {} for profile in profiles}
            for _, (sample, *names) in table.rows(["SAMPLE_ID"], profiles):
                key = sample_key(sample)
                for profile, name in zip(profiles, names, strict=True):
                    self._matrix[profile][key] = name
            # Every sample would pass for an exome, and be negative for the genes off its panel.
            if not any(s.key in column for column in self._matrix.values() for s in samples):
                raise UserError(f"{file.path} gives a panel for none of the study's samples.")

    def assays(self, content: Content, file: DataFile, in_file: Collection[int]) -> list[Assay]:
        """One a sample. `in_file` are the samples that the data file mentions."""
        profiles = (file.meta.get("stable_id", "").casefold(), *content.value.profile_ids)
        column = next((self._matrix[name] for name in profiles if name in self._matrix), {})
        cases = self._layout.cases(content.value.case_list, content.value.case_category)
        listed = None if cases is None else set(map(sample_key, cases))
        if listed and listed.isdisjoint(sample.key for sample in self._samples):
            raise UserError(f"The case list for {file.path} holds none of the study's samples.")
        assays = []
        for row, sample in enumerate(self._samples):
            name = column[sample.key] if sample.key in column else self._fallback(sample, file)
            if listed is not None:
                is_done = sample.key in listed
            else:
                # In a matrix, no panel means either an exome or no assay.
                is_done = bool(name) or not column or row in in_file
            has_panel = name and name.upper() not in _EVERY_GENE
            panel = self._panels.proper_name(name) if has_panel else None
            assays.append(Assay(panel, is_done and not sample.assay_failed))
        return assays

    def _fallback(self, sample: Sample, file: DataFile) -> str:
        return (
            clean(file.meta.get("gene_panel", ""))
            or sample.panel
            or self._matrix.get("mutations", {}).get(sample.key)
            or _PANEL_BY_SUFFIX.get(sample.key[-4:].upper(), "")
        )
