"""Our checkpoints record what they were trained on, as salted hashes of its content.

IDs can be guessed, so their hashes stay in the private cache and out of the file. The first format
had them in the file, and nothing of the content.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from slidebench.cache.store import Cache
from slidebench.errors import UserError, abbreviate
from slidebench.filenames import without_suffix
from slidebench.files import write_json

FORMAT = 2
_KEY = "slidebench"
_HASHES = {1: "seen", 2: "contents"}

People = Mapping[str, Collection[str]]
"""This maps each patient to their slides."""
Marks = Mapping[str, Collection[str]]
"""This maps each slide to the digests of its content."""


def metadata(about: Mapping[str, Any], marks: Iterable[str], salt: str) -> dict[str, str]:
    contents = sorted(_hashes(marks, salt))
    return {_KEY: json.dumps({**about, "format": FORMAT, "salt": salt, "contents": contents})}


def remember_ids(people: People, salt: str, cache: Cache) -> None:
    """Cache the IDs' hashes, since only an ID ties an unseen slide to a patient who was seen."""
    file = ids_file(salt, cache)
    write_json(file, sorted(id_hashes(people, salt) | _read_ids(file)))


def ids_file(salt: str, cache: Cache) -> Path:
    return cache.folder / "checkpoints" / f"{hashlib.sha256(salt.encode()).hexdigest()[:32]}.json"


def provenance_of(path: Path) -> dict[str, Any] | None:
    """Return a checkpoint's record of its training, or None if another program wrote it."""
    try:
        with safe_open(path, "np") as file:
            text = (file.metadata() or {}).get(_KEY)
    except SafetensorError:
        return None
    if not text:
        return None
    try:
        provenance = dict(json.loads(text))
        if provenance["format"] > FORMAT:
            raise UserError(f"{path} is from a newer slidebench. Upgrade to use it.")
        hashes = provenance[_HASHES[provenance["format"]]]
        if isinstance(provenance["salt"], str) and isinstance(hashes, list):
            return provenance | {"genomics": bool(provenance["genomics"])}
    except (ValueError, TypeError, KeyError):
        pass
    raise UserError(f"{path} is damaged: it no longer says what it was trained on.")


def history_of(path: Path) -> dict[str, Any]:
    """Return what a file from `pretrain` says of itself, without the hashes of what it saw."""
    provenance = provenance_of(path) or {}
    hidden = ("salt", *_HASHES.values())
    return {key: value for key, value in provenance.items() if key not in hidden}


def refuse_overlap(
    path: Path,
    held_out: People,
    labels_held_out: People,
    task: str,
    cache: Cache | None = None,
    marks_of: Callable[[list[str]], Marks] | None = None,
) -> None:
    """Refuse weights that were trained on held-out patients. Those in `labels_held_out` are barred
    only from a pretraining that saw genomics."""
    if (provenance := provenance_of(path)) is None:
        return
    salt = provenance["salt"]
    barred = {**held_out, **labels_held_out} if provenance["genomics"] else held_out
    ids = set(provenance.get("seen", ())) | _read_ids(ids_file(salt, cache or Cache()))
    shared = [patient for patient in barred if ids & id_hashes({patient: barred[patient]}, salt)]
    evidence = "IDs"
    if not shared and marks_of and (contents := set(provenance.get("contents", ()))):
        marks = marks_of([slide for slides in barred.values() for slide in slides])
        seen = {slide for slide in marks if contents & _hashes(marks[slide], salt)}
        shared = [patient for patient in barred if not seen.isdisjoint(barred[patient])]
        evidence = "slides' content"
    if shared:
        raise UserError(
            f"{path} was trained on {len(shared)} of the patients that '{task}' holds out, going "
            f"by their {evidence} ({abbreviate(sorted(shared), 3)}). Pretrain on other patients, "
            "or leave --weights out so that the run pretrains inside each split."
        )


def id_hashes(people: People, salt: str) -> set[str]:
    """Hash patients' and slides' IDs. A task without a patient column has only the slides'."""
    names = [f"patient:{patient}" for patient in people]
    return _hashes(map(str.casefold, names), salt) | slide_hashes(people, salt)


def slide_hashes(people: People, salt: str) -> set[str]:
    slides = (slide for slides in people.values() for slide in slides)
    return _hashes((f"slide:{without_suffix(slide)}".casefold() for slide in slides), salt)


def _hashes(texts: Iterable[str], salt: str) -> set[str]:
    return {hashlib.sha256(f"{salt}:{text}".encode()).hexdigest()[:16] for text in texts}


def _read_ids(file: Path) -> set[str]:
    try:
        return set(json.loads(file.read_bytes()))
    except FileNotFoundError:
        return set()
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged. Remove it, and run `pretrain` again.") from error
