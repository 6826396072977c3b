"""`init` makes a task file from a spreadsheet and a folder of slides."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slidebench.cache.store import Cache
from slidebench.cohort.labels import Ambiguous
from slidebench.cohort.records import read_cohort
from slidebench.cohort.table import ARCHIVES
from slidebench.errors import UserError
from slidebench.files import ensure_folder
from slidebench.plugin.registry import Registry
from slidebench.slides.reader_choice import SlideReaders
from slidebench.specs.task import TaskSpec
from slidebench.specs.yaml_file import YamlFile
from slidebench.tasks.drafting import draft_task, seen_from, task_text
from slidebench.tasks.infer_columns import read_label_table, slide_column
from slidebench.tasks.init_report import NOT_STATED, CohortFiles, InitReport

_PLAIN_FOLDERS = {"data", "csv", "labels", "metadata", "tables", "clinical", "dataset_csv"}


def init(
    table: Path | str,
    slides: Path | str | None = None,
    *,
    target: Sequence[str] | str = (),
    out: Path | str = "task.yaml",
    features: Mapping[str, Path | str] | None = None,
    columns: Mapping[str, str] | None = None,
    positive: str | None = None,
    mpp: float | None = None,
    sheet: str | None = None,
    plugins: Sequence[Path | str] = (),
) -> InitReport:
    """Write a commented task to `out`, which must not exist, and report on the cohort."""
    table, out = Path(table).expanduser(), Path(out).expanduser()
    root = Path(slides).expanduser() if slides else None
    imported = {name: Path(path).expanduser() for name, path in (features or {}).items()}
    targets = [target] if isinstance(target, str) else list(target)
    if out.exists():
        raise UserError(f"{out} exists, and is left as it is. Choose another name with --out.")
    if not root and not imported:
        raise UserError("Say where the slides are, with --slides DIR or --features NAME=PATH.")
    if positive and len(targets) != 1:
        raise UserError("--positive goes with one --target.")
    report = InitReport(out)
    with Cache() as cache:
        readers = SlideReaders.of(Registry.installed(plugins))
        files = CohortFiles(root, imported, cache.metadata, readers)
        whole = read_label_table(table, sheet, files.names)
        given = {role: whole.column(name) for role, name in (columns or {}).items()}
        slide = given.pop("slide", None) or slide_column(whole, files.names, files.examples)
        lacking = files.join(sorted({row.cells[slide] for row in whole.rows} - {""}), report)
        absent = {"", *(exclusion.slide for exclusion in lacking)}
        if not (rows := [row for row in whole.rows if row.cells[slide] not in absent]):
            raise UserError(f"No slide in '{slide}' of {table} has all of its files.")
        targets = list(dict.fromkeys(map(whole.column, targets)))
        present = replace(whole, rows=rows)
        draft = draft_task(whole, present, {"slide": slide} | given, targets, positive)
        keys: dict[str, Any] = {
            "name": _name_for(table) if out.stem == "task" else out.stem,
            "table": seen_from(out, table),
            "sheet": whole.sheet,
            "columns": draft.columns,
            "slides": root and seen_from(out, root),
            "mpp": mpp,
            "features": {name: seen_from(out, path) for name, path in imported.items()} or None,
        } | draft.design
        stated = {key: value for key, value in keys.items() if value is not None}
        task = YamlFile(Path("The options"), stated, {}).parse(TaskSpec)
        report.describe(task)
        try:
            cohort = read_cohort(task, lambda _: table).without(lacking)
            report.count(task, files.read_resolutions(cohort, report))
        except Ambiguous as error:
            # A line in the task settles it, so the file is written all the same.
            report.problems.append(str(error))
    report.notes = draft.notes
    shown = [*stated, "mpp"] if NOT_STATED in report.resolutions else list(stated)
    content = {key: value for key, value in keys.items() if key in shown}
    ensure_folder(out.parent)
    with out.open("x", encoding="utf-8") as file:
        file.write(task_text(content, draft.other_targets, report.notes))
    return report


def _name_for(table: Path) -> str:
    """Names a task after its table and folder, since many tables are called labels.csv."""
    stem = Path(table.stem).stem if table.suffix.lower() in ARCHIVES else table.stem
    folders = (table.parent.resolve() / table.name).parents
    folder = next(parent for parent in folders if parent.name.lower() not in _PLAIN_FOLDERS)
    # The name is published, and a home folder's is the user's.
    is_telling = folder.name and folder != Path.home() and folder.name.lower() not in stem.lower()
    return f"{folder.name}_{stem}" if is_telling else stem
