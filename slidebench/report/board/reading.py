"""Finding and reading result.json files. Nothing else in a result folder is opened."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from slidebench.errors import UserError, attempt_all, some
from slidebench.report.board.checking import contradictions, gaps
from slidebench.report.record import RESULT_FILE, ResultRecord
from slidebench.report.results import Results
from slidebench.version import VERSION

Places = Results | Path | str | Sequence[Path | str]

_SCHEMA = max(get_args(ResultRecord.model_fields["schema_version"].annotation))


def read_records(results: Places, check: bool = False) -> dict[Path, ResultRecord]:
    """By file. With `check`, each score must also follow from its evidence."""
    given = results.folders if isinstance(results, Results) else results
    places = [Path(p).expanduser() for p in ([given] if isinstance(given, Path | str) else given)]
    if not places:
        raise UserError("Name at least one folder of results.")
    found = (file for files in attempt_all(_files_in, places) for file in files)
    files = list({file.resolve(): file for file in found}.values())
    return dict(zip(files, attempt_all(lambda file: read_record(file, check), files), strict=True))


def _files_in(place: Path) -> list[Path]:
    if place.is_file():
        return [place]
    if not place.is_dir():
        raise UserError(f"There is no folder {place}. Give the --out of `slidebench run`.")
    if not (files := sorted(_walk(place))):
        raise UserError(
            f"There is no {RESULT_FILE} in {place}. Give the --out of `slidebench run`."
        )
    return files


def _walk(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    visited = set()
    for folder, below, names in os.walk(top, onerror=refuse, followlinks=True):
        is_new = (real := Path(folder).resolve()) not in visited
        visited.add(real)
        # Hidden folders hold superseded results.
        below[:] = [name for name in below if is_new and not name.startswith(".")]
        if RESULT_FILE in names:
            yield Path(folder, RESULT_FILE)


def read_record(file: Path, check: bool = False) -> ResultRecord:
    content = file.read_bytes()
    try:
        record = ResultRecord.model_validate_json(content)
    except ValidationError as error:
        # Any release may add a field, and damage does not.
        if _is_newer(content) or all(e["type"] == "extra_forbidden" for e in error.errors()):
            fields = some(dict.fromkeys(str(e["loc"][-1]) for e in error.errors() if e["loc"]), 3)
            raise UserError(
                f"{file} is from a newer slidebench (see its {fields}). Upgrade to read it."
            ) from error
        faults = [f"{'.'.join(map(str, e['loc'])) or 'file'}: {e['msg']}" for e in error.errors()]
    else:
        faults = list(gaps(record))
    if faults:
        raise UserError(
            f"{file} is damaged, or is not a slidebench result ({some(faults, 2)}). "
            "Run it again, or move it away."
        )
    if check and (faults := list(contradictions(record))):
        raise UserError(f"{file} contradicts itself: {some(faults, 3)}. Run it again.")
    return record


def _is_newer(content: bytes) -> bool:
    try:
        record = json.loads(content)
        if record["schema_version"] > _SCHEMA:
            return True
        return _release(record["versions"]["slidebench"]) > _release(VERSION)
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
