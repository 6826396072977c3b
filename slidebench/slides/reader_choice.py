"""This module chooses the reader for a slide's file, without importing its code until it is
needed."""

import glob
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slidebench.errors import UserError
from slidebench.filenames import SLIDE_SUFFIXES
from slidebench.plugin.built_in import built_in_readers
from slidebench.plugin.code import load_code, source_of
from slidebench.plugin.specs import SlideReaderSpec

if TYPE_CHECKING:
    from slidebench.plugin.registry import Registry


@dataclass(frozen=True)
class SlideReader:
    """This is a reader in a form that can be sent to other processes and machines."""

    spec: SlideReaderSpec
    key: str = ""
    """The key identifies a plugin's code. A built-in reader has none, so that stored keys hold."""
    plugin_file: Path | None = None
    """Another process must run this local plugin to get the code."""

    @classmethod
    def of(cls, spec: SlideReaderSpec) -> "SlideReader":
        if spec in built_in_readers():
            return cls(spec)
        # Readers' processes import this module, and start sooner without these.
        from slidebench.cache.keys import spec_key
        from slidebench.plugin.local import LOCAL_PLUGINS

        is_local = spec.build.partition(":")[0] in LOCAL_PLUGINS
        return cls(spec, spec_key(spec), source_of(spec.build) if is_local else None)

    def code(self) -> Callable[..., Any]:
        module = self.spec.build.partition(":")[0]
        if self.plugin_file and module not in sys.modules:
            from slidebench.plugin.registry import Registry

            Registry().add_file(self.plugin_file)
            if module not in sys.modules:  # Its name stands for its content.
                raise UserError(f"{self.plugin_file} has changed since the run began. Run again.")
        return load_code(self.spec.build)


class SlideReaders:
    """The longest suffix wins, and for the same suffix a plugin's reader beats a built-in one."""

    def __init__(self, specs: Iterable[SlideReaderSpec] | None = None) -> None:
        self._claims: dict[str, list[SlideReaderSpec]] = {}
        for spec in built_in_readers() if specs is None else specs:
            for suffix in set(spec.suffixes):
                self._claims.setdefault(suffix, []).append(spec)
        self.suffixes = (*SLIDE_SUFFIXES, *self._claims)
        """Files with these suffixes count as slides, whether or not anything reads them."""
        self.suffixes_with_companions = tuple(
            suffix for suffix, claims in self._claims.items() if any(c.companions for c in claims)
        )
        self._chosen: dict[str, SlideReader] = {}

    @classmethod
    def of(cls, registry: "Registry") -> "SlideReaders":
        return cls(registry.all(SlideReaderSpec))

    def for_name(self, name: str) -> SlideReader | None:
        if (suffix := self._suffix_of(name)) and suffix not in self._chosen:
            claims = self._claims[suffix]
            plugins = [spec for spec in claims if spec not in built_in_readers()]
            if len(plugins) > 1:
                names = " and ".join(f"'{spec.name}'" for spec in plugins)
                raise UserError(f"The slide readers {names} both read {suffix}. Remove one.")
            self._chosen[suffix] = SlideReader.of((plugins or claims)[0])
        return self._chosen.get(suffix)

    def companions_of(self, path: Path) -> list[Path]:
        """List a slide's other files by all readers of its suffix, so that none need repeat
        them."""
        suffix = self._suffix_of(path.name)
        stem = glob.escape(path.name[: -len(suffix)])
        found = {
            file
            for spec in self._claims.get(suffix, ())
            for pattern in spec.companions
            for file in path.parent.glob(pattern.replace("{stem}", stem))
        }
        return sorted(file for file in found if file != path and not file.is_dir())

    def _suffix_of(self, name: str) -> str:
        return max(filter(name.lower().endswith, self._claims), key=len, default="")
