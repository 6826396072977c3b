"""The prompts for an LLM, the texts that stand in for one, and the reading of its replies."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from slidebench import Biomarker
from slidebench_plugins.knowledge.settings import Settings
from slidebench_plugins.knowledge.uniprot import Entry

TEXT_TOKENS = 256
_ROOM = TEXT_TOKENS - 16  # A margin for the estimate below.
_SHORTEST_LINE = 12
_PROMPT_ROOM = 1500
# Close to WordPiece on this kind of text, so that no tokenizer is loaded to word a text.
_TOKEN = re.compile(r"[A-Z]?[a-z]{1,6}|[A-Z]{1,2}|\d{1,2}|\S")
_ANSWER_FORM = (
    "Answer with one paragraph of plain prose, under 120 words, with no headings, lists or "
    "citations. Where little is known, say so and do not guess."
)


class Subject(NamedTuple):
    gene: str
    alteration: str
    cancer_type: str


class Tumour(NamedTuple):
    biomarkers: tuple[Biomarker, ...]
    cancer_type: str


def description(subject: Subject, entry: Entry) -> str:
    place = f" in {subject.cancer_type}" if subject.cancer_type else ""
    heading = f"{subject.gene} {subject.alteration}{place}."
    return f"{heading} {shorten(_about(entry), _ROOM - tokens_in(heading))}".strip()


def summary(tumour: Tumour, entries: Mapping[str, Entry]) -> str:
    """Every alteration is named first. The genes' lines then share the room that is left."""
    heading = findings(tumour)
    return " ".join([heading, *_gene_lines(tumour, entries, _ROOM - tokens_in(heading))])


def description_prompt(subject: Subject, entry: Entry) -> str:
    about = shorten(_about(entry), _PROMPT_ROOM)
    background = f"UniProt says this of the product of {subject.gene}: {about}\n\n" if about else ""
    return (
        f"{background}Describe {subject.alteration} of the gene {subject.gene} in "
        f"{subject.cancer_type or 'cancer'}: what it does to the protein, which pathways it "
        f"disturbs, and its role in this disease. {_ANSWER_FORM}"
    )


def summary_prompt(tumour: Tumour, entries: Mapping[str, Entry]) -> str:
    lines = "".join(f"{line}\n" for line in _gene_lines(tumour, entries, _PROMPT_ROOM))
    return (
        f"Sequencing result: {findings(tumour)}\n{lines}\nSummarise what these alterations mean "
        f"together for the biology of this tumour, and name the pathways involved. {_ANSWER_FORM}"
    )


def findings(tumour: Tumour) -> str:
    genes: dict[str, list[str]] = {}
    # The many mutations of a hypermutated tumour go last, where a cut loses least.
    for biomarker in sorted(tumour.biomarkers, key=lambda b: (b.kind == "mutation", b.kind)):
        genes.setdefault(biomarker.kind, []).append(biomarker.gene)
    found = "; ".join(f"{kind} of {', '.join(names)}" for kind, names in genes.items())
    return f"{tumour.cancer_type or 'Tumour'} with {found or 'no alteration found'}."


def tokens_in(text: str) -> int:
    return len(_TOKEN.findall(text))


@lru_cache(maxsize=1 << 16)
def shorten(text: str, tokens: int) -> str:
    """Cut at a sentence's end if that keeps at least half, else between words."""
    pieces = list(_TOKEN.finditer(text))
    if len(pieces) <= tokens:
        return text
    kept = text[: pieces[max(tokens - 1, 0)].start()]
    sentences = kept.rpartition(". ")[0]
    kept = sentences if len(sentences) > len(kept) / 2 else kept.rpartition(" ")[0]
    return f"{kept.rstrip(',;:.')}." if kept else ""


def _about(entry: Entry) -> str:
    return f"{entry.name}. {entry.function}".strip() if entry.name else entry.function


def _gene_lines(tumour: Tumour, entries: Mapping[str, Entry], room: int) -> list[str]:
    genes = {biomarker.gene for biomarker in tumour.biomarkers}
    known = [f"{gene}: {about}" for gene in genes if (about := _about(entries[gene]))]
    # Shortest first, so that what one line leaves unused goes to the longer ones.
    known.sort(key=lambda line: (len(line), line))
    lines = []
    for done, line in enumerate(known):
        share = max(room // (len(known) - done), _SHORTEST_LINE)
        if share <= room and ": " in (short := shorten(line, share)):
            lines.append(short)
            room -= tokens_in(short)
    return sorted(lines)


_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
# Many chat templates open the reasoning themselves, so a reply may hold only its end.
_REASONING_END = re.compile(
    rf"[<◁\[]/{_TAG}[>▷\]]|<\|close\|>think<\|sep\|>|<channel\|>"
    r"|<\|channel\|>final<\|message\|>|assistantfinal",
    re.IGNORECASE,
)
_REASONING_START = re.compile(rf"[<◁\[]{_TAG}[>▷\]]|<\|channel\|?>", re.IGNORECASE)
_ANSWER_TAG = re.compile(r"</?(?:answer|response)>")
_SENTENCE_END = re.compile(r"[.!?][\W_]*$")


def without_reasoning(reply: str) -> str:
    """The answer on one line. It is empty if the reasoning never ends."""
    answer = _REASONING_END.split(reply)[-1]
    return "" if _REASONING_START.search(answer) else " ".join(_ANSWER_TAG.sub("", answer).split())


def salvage(text: str, settings: Settings) -> str:
    """The answer in a text that was stored with no check that the reply had ended. It is empty if
    the reply may have been cut off.

    A local model was stopped after 200 tokens, so even a text that ends with a sentence may be
    the start of its reasoning. Its answers cost only time, whereas an endpoint's were paid for."""
    answer = without_reasoning(text)
    is_local = settings.llm and not settings.llm_url
    return answer if _SENTENCE_END.search(answer) and not is_local else ""
