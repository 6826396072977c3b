"""From patients' alterations to the vectors that MARBLE aligns their slides with."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from slidebench.contracts import PretrainingData
from slidebench_plugins.knowledge import llm, wording
from slidebench_plugins.knowledge.descriptions import are_all_written, describe
from slidebench_plugins.knowledge.hgvs import Cause, mutate
from slidebench_plugins.knowledge.preflight import check, download
from slidebench_plugins.knowledge.pretrained import public_name
from slidebench_plugins.knowledge.settings import Settings
from slidebench_plugins.knowledge.subjects import (
    altered_genes,
    changed_genes,
    profiles_of,
    subjects_of,
    tumours_of,
)
from slidebench_plugins.knowledge.uniprot import Annotations, annotate, needs_network
from slidebench_plugins.knowledge.vectors import vectors_of

__all__ = [
    "Knowledge",
    "biomarker_texts",
    "check",
    "download",
    "mutant_proteins",
    "patient_summaries",
]


@dataclass(frozen=True)
class Knowledge:
    vectors: NDArray[np.float32]
    """[items, width]."""
    members: list[list[int]]
    """For each profile, its rows of `vectors`."""
    notes: list[str]
    """For the published result: no IDs, paths, addresses or keys."""


def biomarker_texts(data: PretrainingData, settings: Settings) -> Knowledge:
    """One item for each (gene, alteration, cancer type) that occurs."""
    tumours = tumours_of(data, settings.shuffle_descriptions)
    groups = [subjects_of(tumour) for tumour in tumours]
    subjects = sorted({subject for group in groups for subject in group})
    genes, known = altered_genes(tumours), None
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
    """One item for each patient. Patients with the same findings share it."""
    llm.require_consent(settings)
    tumours = tumours_of(data, settings.shuffle_descriptions)
    known = annotate(altered_genes(tumours), settings, data.study)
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
    """One item for each distinct altered sequence, or window of one."""
    known = annotate(changed_genes(data), settings, data.study, proteins=True)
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
