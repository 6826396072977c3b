"""What the cells of a patient column mean: no ID at all, or one ID in several spellings."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from decimal import Decimal

from slidebench.cohort.labels import is_missing
from slidebench.genomics.tcga import patient_barcode

_FLOAT = re.compile(r"(\d+)[.,](?:00?|0{4,})")
"""Three zeros may be thousands."""
_NUMBER = re.compile(r"\d+\.000|\d\.\d+e\+\d\d")
_CODE = re.compile(r"-\d{1,9}|0{1,12}|9{2,12}|8{3,12}")
_DIGIT = re.compile(r"\d")
_MOST_PLACEHOLDERS = 5
_FAR = 20


def patient_in(cell: str) -> str:
    """The ID that a cell gives, or an empty one. Data frames write 101 as 101.0, and the barcode
    of a TCGA sample or slide stands for its patient."""
    if is_missing(cell) or cell == "-":
        return ""
    return whole[1] if (whole := _FLOAT.fullmatch(cell)) else patient_barcode(cell) or cell


def placeholders(ids: Iterable[str]) -> set[str]:
    """Of each row's ID, those that stand for none. They are unlike the rest: a word such as ND
    among IDs with digits, or a code such as 0 or 9999 that is out of range or far too common."""
    slides = Counter(filter(None, ids))
    codes = set(filter(_CODE.fullmatch, slides))
    bare = {text for text in slides if not _DIGIT.search(text) and not patient_barcode(text)}
    rest = slides.keys() - codes - bare
    if len(rest) <= 3 * len(bare | codes):
        return set()
    shapes = Counter(re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", text)) for text in rest)
    if 2 * max(shapes.values()) <= len(rest):  # Among random codes, one may have no digit.
        lengths = set(map(len, rest))
        bare = {text for text in bare if len(text) not in lengths}
    numbers = [float(text) for text in rest if text.isdecimal()]
    low, high = max(0, min(numbers, default=math.inf) - _FAR), max(numbers, default=0) + _FAR
    most = max(slides[text] for text in rest)
    odd = {c for c in codes if slides[c] > (2 * most if low <= int(c) <= high else 1)}
    return odd | (bare if len(bare) <= _MOST_PLACEHOLDERS else set())


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def parted(text: str) -> str:
    """An ID's runs of letters and of digits, without leading zeros: P-07 and p7 give one form."""
    folded = f"{Decimal(text):.0f}" if _NUMBER.fullmatch(text.lower()) else _folded(text)
    return " ".join(run.lstrip("0") or "0" for run in re.findall(r"\d+|[^\W\d_]+", folded)) or text


def _joined(text: str) -> str:
    """An ID without its punctuation: 1,101 and 1101 give one form."""
    return re.sub(r"[\W_]", "", _folded(text)).lstrip("0") or text


def first_spellings(ids: Collection[str]) -> dict[str, str]:
    """For each ID, the first in order of all that may be the same."""
    earlier = {text: text for text in ids}

    def first(text: str) -> str:
        while earlier[text] != text:
            text = earlier[text]
        return text

    respellable = sorted(text for text in earlier if not patient_barcode(text))
    for form in (parted, _joined):
        seen: dict[str, str] = {}
        for text in respellable:
            one, other = sorted((first(text), first(seen.setdefault(form(text), text))))
            earlier[other] = one
    return {text: first(text) for text in earlier}
