"""Patients' alterations become the vectors that MARBLE aligns slides with."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench import Biomarker, PretrainingData, Profile, UserError
from slidebench.toolkit import Cache, accessions, attempt_all, digest_of
from slidebench_plugins.knowledge import llm, uniprot, wording
from slidebench_plugins.knowledge.descriptions import are_all_written, describe, saved_descriptions
from slidebench_plugins.knowledge.hgvs import Cause, mutate
from slidebench_plugins.knowledge.pretrained import check_model, model_folder, public_name
from slidebench_plugins.knowledge.settings import Settings
from slidebench_plugins.knowledge.uniprot import Annotations, Entry, annotate, needs_network
from slidebench_plugins.knowledge.vectors import vectors_of
from slidebench_plugins.knowledge.wording import Subject, Tumour


@dataclass(frozen=True)
class Knowledge:
    vectors: NDArray[np.float32]
    """[items, width]."""
    members: list[list[int]]
    """For each profile, its rows of `vectors`."""
    notes: list[str]
    """For the published result: no IDs, paths, addresses or keys."""


def biomarker_texts(data: PretrainingData, settings: Settings) -> Knowledge:
    """Embeds one item for each (gene, alteration, cancer type) that occurs."""
    tumours = _tumours_of(data, settings.shuffle_descriptions)
    groups = [_subjects_of(tumour) for tumour in tumours]
    subjects = sorted({subject for group in groups for subject in group})
    genes, known = _altered_genes(tumours), None
    if not (needs_network(genes, settings, data.study) and are_all_written(subjects, settings)):
        known = annotate(genes, settings, data.study)
    texts, authors = describe(subjects, known.entries if known else {}, settings, data.device)
    rows = {subject: row for row, subject in enumerate(subjects)}
    return Knowledge(
        vectors_of(texts, settings.text_model, is_protein=False, device=data.device),
        [[rows[subject] for subject in group] for group in groups],
        [authors, *_text_notes(known, settings)],
    )


def patient_summaries(data: PretrainingData, settings: Settings) -> Knowledge:
    """Embeds one item for each patient. Patients with the same findings share it."""
    llm.require_consent(settings)
    tumours = _tumours_of(data, settings.shuffle_descriptions)
    known = annotate(_altered_genes(tumours), settings, data.study)
    rows = {tumour: row for row, tumour in enumerate(dict.fromkeys(tumours))}
    if settings.llm:
        prompts = [wording.summary_prompt(tumour, known.entries) for tumour in rows]
        texts = llm.ask(prompts, settings, data.device)
        author = f"written by {public_name(settings.llm)}"
    else:
        texts = [wording.summary(tumour, known.entries) for tumour in rows]
        author = "joined from the genes' UniProt entries, without an LLM"
    notes = [f"Patient summaries: {len(rows):,} for {len(tumours):,} patients, {author}."]
    if overlong := sum(wording.tokens_in(text) > wording.TEXT_TOKENS for text in texts):
        notes.append(f"About {overlong:,} summaries were cut at {wording.TEXT_TOKENS} tokens.")
    return Knowledge(
        vectors_of(texts, settings.text_model, is_protein=False, device=data.device),
        [[rows[tumour]] for tumour in tumours],
        [*notes, *_text_notes(known, settings)],
    )


def mutant_proteins(data: PretrainingData, settings: Settings) -> Knowledge:
    """Embeds one item for each distinct altered sequence, or window of one."""
    known = annotate(_changed_genes(data), settings, data.study, proteins=True)
    groups = [sorted(set(profile.changes)) for profile in profiles_of(data)]
    occurrences = Counter(change for group in groups for change in group)
    rows: dict[str, int] = {}
    row_of: dict[tuple[str, str], int] = {}
    causes: Counter[Cause] = Counter()
    other_isoform, windowed = set(), 0
    for (gene, change), count in sorted(occurrences.items()):
        mutant = mutate(known.entries[gene].sequence, change)
        if isinstance(mutant, Cause):
            causes[mutant] += count
            if mutant is Cause.MISMATCH:
                other_isoform.add(gene)
        else:
            window = mutant.window(settings.protein_window)
            row_of[gene, change] = rows.setdefault(window, len(rows))
            windowed += count * (len(window) < len(mutant.sequence))
    notes = [
        f"{occurrences.total() - causes.total():,} of {occurrences.total():,} protein changes gave "
        f"a sequence ({len(rows):,} distinct), from {known.origin}; {windowed:,} were cut to "
        f"{settings.protein_window:,} residues around the change. "
        f"Embedded with {public_name(settings.protein_model)}."
    ]
    if causes:
        counts = "; ".join(f"{cause}: {count:,}" for cause, count in causes.most_common())
        notes.append(f"{causes.total():,} protein changes gave no sequence ({counts}).")
    if doubtful := sum(occurrences[change] for change in row_of if change[0] in other_isoform):
        notes.append(
            f"{doubtful:,} of the changes that were used are in genes where others did not fit "
            "the canonical isoform, so some may fit by chance."
        )
    return Knowledge(
        vectors_of(list(rows), settings.protein_model, is_protein=True, device=data.device),
        [[row_of[change] for change in group if change in row_of] for group in groups],
        notes,
    )


def _text_notes(known: Annotations | None, settings: Settings) -> list[str]:
    notes = [known.coverage()] if known else []
    notes.append(f"Texts were embedded with {public_name(settings.text_model)}.")
    if settings.shuffle_descriptions:
        notes.append("Control: every gene was given another gene's text, by a fixed permutation.")
    return notes


def check(
    data: PretrainingData,
    settings: Settings,
    *,
    text: bool,
    proteins: bool,
    summaries: bool = False,
) -> None:
    """Raises every problem at once. `summaries` says that the texts are patient summaries.
    What the cache already holds costs no request."""
    text = text or summaries
    tumours = _tumours_of(data, settings.shuffle_descriptions)
    genes = [
        *(_altered_genes(tumours) if text else ()),
        *(_changed_genes(data) if proteins else ()),
    ]
    subjects = sorted({subject for tumour in tumours for subject in _subjects_of(tumour)})
    entries: dict[str, Entry] = {}

    def check_uniprot() -> None:
        if not needs_network(genes, settings, data.study):
            entries.update(annotate(genes, settings, data.study, proteins=proteins).entries)
        elif proteins or summaries or not are_all_written(subjects, settings):
            uniprot.probe()

    def check_summaries() -> None:
        llm.require_consent(settings)
        if settings.llm and not (
            entries and are_answered({wording.summary_prompt(t, entries) for t in tumours})
        ):
            llm.check_llm(settings)

    def check_descriptions() -> None:
        path = settings.descriptions
        if path and not path.parent.is_dir():
            raise UserError(f"The folder of the descriptions file {path} does not exist.")
        lacking = set(subjects) - set(saved_descriptions(subjects, settings))
        if not settings.llm or not lacking:
            return
        prompts = {wording.description_prompt(s, entries.get(s.gene, Entry())) for s in lacking}
        if not are_answered(prompts):
            llm.check_llm(settings)

    def are_answered(prompts: set[str]) -> bool:
        return not llm.unanswered(prompts, settings, Cache())

    steps: list[Callable[[], None]] = [check_uniprot] if text or proteins else []
    if text:
        steps.append(check_summaries if summaries else check_descriptions)
        steps.append(lambda: check_model(settings.text_model, "text_model"))
    if proteins:
        steps.append(lambda: check_model(settings.protein_model, "protein_model"))
    attempt_all(lambda step: step(), steps)


def download(**options: Any) -> dict[str, Path]:
    """Fetches the built-in genes' UniProt entries, unless files replace them, and each model that
    `options` names. They are all of a pretraining's options, with its schedule."""
    settings = Settings(**{name: options[name] for name in options.keys() & Settings.model_fields})
    paths = {}

    def fetch(option: str) -> None:
        if option == "uniprot":
            uniprot.fetch_entries(sorted(accessions()), accessions())
            paths["UniProt entries"] = uniprot.saved_path()
        else:
            paths[options[option]] = model_folder(options[option], option)

    wanted = [option for option in ("text_model", "protein_model") if options.get(option)]
    if settings.llm and not settings.llm_url:
        wanted.append("llm")
    if not settings.functions and not settings.sequences:
        wanted.append("uniprot")
    attempt_all(fetch, wanted)
    return paths


def profiles_of(data: PretrainingData) -> Sequence[Profile]:
    if not data.profiles or not any(profile.biomarkers for profile in data.profiles):
        raise UserError(
            "MARBLE aligns slides with biomarkers, and no pretraining patient has one. Point the "
            "task's `genomics` at a cBioPortal study, or use agata, which needs none."
        )
    return data.profiles


def _tumours_of(data: PretrainingData, shuffle: bool) -> list[Tumour]:
    """Shuffling swaps only the gene, so that a control still knows alteration and cancer type."""
    profiles = profiles_of(data)
    genes = {biomarker.gene for profile in profiles for biomarker in profile.biomarkers}
    dealt = _deal(genes) if shuffle else {}
    tumours = []
    for profile in profiles:
        found = {Biomarker(dealt.get(b.gene, b.gene), b.kind) for b in profile.biomarkers}
        tumours.append(Tumour(tuple(sorted(found)), " ".join((profile.cancer_type or "").split())))
    return tumours


def _subjects_of(tumour: Tumour) -> list[Subject]:
    return [Subject(b.gene, b.kind, tumour.cancer_type) for b in tumour.biomarkers]


def _altered_genes(tumours: Iterable[Tumour]) -> list[str]:
    return sorted({biomarker.gene for tumour in tumours for biomarker in tumour.biomarkers})


def _changed_genes(data: PretrainingData) -> list[str]:
    return sorted({gene for profile in profiles_of(data) for gene, _ in profile.changes})


def _deal(genes: Iterable[str]) -> dict[str, str]:
    """One cycle in hash order: no gene keeps its text, and like names are not neighbours."""
    order = sorted(genes, key=lambda gene: digest_of(gene.encode()))
    return dict(zip(order, order[1:] + order[:1], strict=True))
