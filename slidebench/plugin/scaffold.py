"""`plugin new` writes a package that works as it is."""

import re
from pathlib import Path
from string import Template

from slidebench.errors import UserError
from slidebench.files import write_bytes
from slidebench.plugin.registry import Registry

_TEMPLATE = Path(__file__).parent / "template"


def write_package(name: str, folder: Path) -> None:
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_-]*[A-Za-z0-9])?", name):
        raise UserError(f"'{name}' will not do. Start with a letter; use letters, digits, - and _.")
    if folder.exists():
        raise UserError(f"{folder} exists already. Choose another name, or move it.")
    for entry in Registry.installed().entries:
        if name in (entry.spec.name, entry.package):
            raise UserError(f"The name '{name}' is taken by the package {entry.package}.")
    # A suffix of its own keeps the module from hiding another, whatever the name.
    words = {"name": name, "module": f"{name.lower().replace('-', '_')}_plugin"}
    for source in _TEMPLATE.rglob("*.in"):
        place = source.relative_to(_TEMPLATE).with_suffix("").as_posix()
        text = Template(source.read_text(encoding="utf-8")).substitute(words)
        write_bytes(folder / place.replace("module/", f"{words['module']}/"), text.encode())
