"""Text as Excel and Notepad save it."""

from pathlib import Path

from slidebench.errors import UserError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""In order of preference: the library's own ranking reads UTF-8's ≥ as three Windows letters."""


def read_text(path: Path, content: bytes | None = None) -> str:
    """`content` is what the file unpacks to, if it is an archive."""
    from charset_normalizer import from_bytes

    # Tables of IDs and codes look like noise, so no amount of it rules an encoding out.
    content = path.read_bytes() if content is None else content
    fitting = from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False
    )
    found = min(fitting, key=lambda each: _ENCODINGS.index(each.encoding), default=None)
    if found is None or "\0" in (text := str(found)):
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return text
