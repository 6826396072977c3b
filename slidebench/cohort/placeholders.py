"""Cells that may stand for a missing value, though no list of spellings has them.

Such a cell gives itself away by being unlike the rest of its column. Nothing here decides what it
means: ND is "not determined" in one laboratory and "not detected" in the next.
"""

import re
from collections.abc import Callable, Collection, Mapping

from slidebench.cohort.labels import is_plain_answer, meaning, number
from slidebench.genomics.tcga import CANCER_NAMES

_SUSPECT = re.compile(
    r"n[^\Wo\d_]|[ux]|uk[n]?|x{2,}|tb[acd]|qns|(\w[./] ?){1,2}\w\.?|\[[a-z ]+\]|[-*]+|.*\?.*"
    r"|not[ _-](?!otherwise|detected|amplified|mutated|methylated).*|(unk|unbek|incon|indeterm).*"
    r"|(un(determ|defin|specif|test|inform|clear)|non?[ _-]?(result|info|call|value|eval)).*"
    r"|(fail|insuffic|inadequ|invalid|equivocal|cannot|missing|error|blank|empty).*"
)
_SENTINEL = re.compile(r"-?(9+|9+[78]|88+|77+)(\.9+)?")
_STAGE = re.compile(r"(\D*?) ?(\d|\b(?:i{1,3}|iv))[a-d]?\d?\+?")
_ORDINARY = {"normal", "other", "others", "benign", "control", "healthy", "none", "mixed", "tumor"}
_ORDINARY |= {"tumour", "negative", "tis", "ptis", "ta", "pta", *map(str.lower, CANCER_NAMES)}
_ORDINARY |= {"low", "intermediate", "high", "weak", "moderate", "strong"}
_DIAGNOSIS = re.compile(r".*(oma|itis|osis|plasia|cell|tumou?r|cancer|ous|oid|ary|lar|tal)\b.*")
_LONG_CODE = 999
_LEAST_AMOUNTS = 5


def doubtful_classes(texts: Collection[str]) -> list[str]:
    """Of a column's stated values, those that may be no class."""
    spelt = {meaning(text): text for text in sorted(texts)}
    values = {key: value for key in spelt if (value := number(key)) is not None}
    if len(spelt) < 3:  # Whatever the second value is called, it is the other class.
        return [spelt[key] for key, value in values.items() if value < -1 and len(values) == 1]
    found = {key for key in spelt if _SUSPECT.fullmatch(key)}
    if len(values) > 2:
        found |= set(doubtful_numbers(dict.fromkeys(values, 1), are_codes=True))
    elif len(values) == 1:  # A lone 0 usually means none.
        found |= set(filter(_is_code, values))

    def is_capitals(key: str) -> bool:
        return spelt[key].isupper() and not any(map(str.isdigit, key))

    def is_strange_word(key: str) -> bool:
        return key[0].isalpha() and not spelt[key].isupper() and not _DIAGNOSIS.fullmatch(key)

    rest = [key for key in spelt if key not in found]
    answers = [key for key in rest if is_plain_answer(key) and key not in values]
    stages = [key for key in rest if _STAGE.fullmatch(key) or key in values]
    if len(answers) > 1:
        found |= set(rest) - set(answers) - set(values)
    if 2 * len(stages) > len(rest):
        found |= set(rest) - set(stages)
    found |= _odd_one(rest, lambda key: len(key) <= 2, lambda key: len(key) >= 4)
    found |= _odd_one(rest, is_strange_word, is_capitals)
    return [spelt[key] for key in sorted(found - _ORDINARY - {"0"}) if not is_plain_answer(key)]


def _is_code(key: str) -> bool:
    return key.startswith("-") or _SENTINEL.fullmatch(key) is not None


def _odd_one(
    keys: list[str], is_odd: Callable[[str], bool], fits: Callable[[str], bool]
) -> set[str]:
    others = [key for key in keys if not fits(key)]
    return set(others) if len(keys) > 2 and len(others) == 1 and is_odd(others[0]) else set()


def doubtful_numbers(patients: Mapping[str, int], are_codes: bool = False) -> list[str]:
    """Of a column's numbers, given with how many patients have each, those such as -999."""
    values = {text: value for text in patients if (value := number(text)) is not None}
    counts = dict.fromkeys(sorted(set(values.values())), 0)
    for text, value in values.items():
        counts[value] += patients[text]
    ordered, found = list(counts), set()
    if len(ordered) < 3:
        return []
    # A few codes, such as -999 and -888, may lie together at either end.
    for size in range(1, min(3, len(ordered) - 2) + 1):
        for end, rest in ((ordered[:size], ordered[size:]), (ordered[-size:], ordered[:-size])):
            # One large amount is only an outlier, and a few amounts show no range.
            is_repeated = are_codes or (counts[end[0]] > 1 and len(rest) >= _LEAST_AMOUNTS)
            if _stands_apart(end, rest, is_repeated):
                found.update(end)
    usual = sum(counts.values()) / len(counts)
    for value in filter(_is_sentinel, ordered):
        is_extreme = abs(value) >= _LONG_CODE and value in (ordered[0], ordered[-1])
        is_heaped = abs(value) >= 99 and counts[value] >= max(4, 4 * usual)
        if "9" in f"{value:g}" and (is_extreme or is_heaped):
            found.add(value)
    return [text for text, value in values.items() if value in found]


def _stands_apart(end: list[float], rest: list[float], is_repeated: bool) -> bool:
    span, gap = rest[-1] - rest[0], max(rest[0] - end[-1], end[0] - rest[-1])
    is_only_negative = end[-1] < 0 <= rest[0]
    if all(map(_is_sentinel, end)):
        return is_only_negative or gap > max(3, span / 2)
    is_far = is_repeated and gap > max(3, 2 * span) and end[0] != 0
    return len(end) == 1 and end[0].is_integer() and (is_only_negative or is_far)


def _is_sentinel(value: float) -> bool:
    return _SENTINEL.fullmatch(f"{value:.12g}") is not None


def unknown_others(texts: Collection[str]) -> list[str]:
    """Of the values that a map's `*` would stand for, those that it must not take unseen. It is
    meant for values too many to name: amounts, and codes such as V600E. A word has to be named."""
    numeric = [text for text in texts if number(text) is not None]
    words = [text for text in texts if not re.search(r"\d", text)]
    is_only = len(set(map(meaning, texts))) == 1
    found = [w for w in words if not is_plain_answer(meaning(w)) and not is_only]
    found += [word for word in words if is_only and _SUSPECT.fullmatch(meaning(word))]
    if len(texts) - len(words) > 2 * len(numeric):  # A number is out of place among codes.
        return sorted(found + numeric)
    if len(numeric) == 1:
        return sorted(found + [text for text in numeric if _is_code(meaning(text))])
    beside_zero = doubtful_numbers(dict.fromkeys(["0", *numeric], 1), len(numeric) < _LEAST_AMOUNTS)
    return sorted(found + list(set(numeric) & set(beside_zero)))
