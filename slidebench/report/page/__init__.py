"""This package writes the leaderboard as one HTML file that needs no network."""

import hashlib
from base64 import b64encode
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from slidebench.files import write_bytes
from slidebench.report.board.model import Board
from slidebench.report.page.content import content_of
from slidebench.terminal import SIMULATED

_SHARED_SCRIPTS = ("dom", "table", "parts", "columns")
_SCRIPTS = (*_SHARED_SCRIPTS, "ranking", "task", "task_cards", "compare", "encoder", "app")
_STYLES = ("page", "tables")


def write_page(board: Board, path: Path) -> None:
    home = files(__name__)
    script = "\n".join((home / "scripts" / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    style = "\n".join((home / "styles" / f"{name}.css").read_text("utf-8") for name in _STYLES)
    environment = Environment(
        loader=PackageLoader(__name__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    page = environment.get_template("page.html").render(
        content=content_of(board),
        script=script,
        style=style,
        script_digest=_digest(script),
        style_digest=_digest(style),
        simulated=SIMULATED,
        is_all_simulated=bool(board.tasks) and all(t.synthetic for t in board.tasks.values()),
    )
    write_bytes(path, page.encode())


def _digest(text: str) -> str:
    return b64encode(hashlib.sha256(text.encode()).digest()).decode()
