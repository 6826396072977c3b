"""Where an extraction's time went."""

from dataclasses import dataclass, field
from typing import Any, Self

from slidebench.features.mode import Mode

_BUSY_SHARE = 0.8
_DECODING_SHARE = 0.4
"""Readers that compute for less of their time are waiting for storage."""


@dataclass
class ExtractionSummary:
    device: str | None = None
    readers: int = 0
    slides: set[str] = field(default_factory=set)
    tiles_read: int = 0
    tiles_reused: int = 0
    """The tiles cached under another choice of a slide's tiles, counted for each model."""
    mode: Mode = Mode.DEFAULT
    wall_s: float = 0
    load_s: float = 0
    """The time spent loading, checking and compiling the models."""
    encode_s: float = 0
    """The time from then until the last slide was written."""
    read_s: float = 0
    """The time spent reading, summed over the readers."""
    read_cpu_s: float = 0
    model_s: dict[str, float] = field(default_factory=dict)
    tiles: dict[str, int] = field(default_factory=dict)
    precision: dict[str, str] = field(default_factory=dict)
    device_s: dict[str, float] = field(default_factory=dict)
    """`model_s` as time of a whole device: a CPU's cores run that many calls at once."""

    def add(self, encoder: str, tiles: int, seconds: float, device_s: float) -> None:
        self.tiles[encoder] = self.tiles.get(encoder, 0) + tiles
        self.model_s[encoder] = self.model_s.get(encoder, 0) + seconds
        self.device_s[encoder] = self.device_s.get(encoder, 0) + device_s

    def note_precision(self, encoder: str, precision: str) -> None:
        """A cluster's workers may differ, until the odd slides are encoded again."""
        used = f"{self.precision.get(encoder, precision)} and {precision}".split(" and ")
        self.precision[encoder] = " and ".join(sorted(set(used)))

    def merge(self, other: Self) -> None:
        """Adds `other` to this one. Wall times add too: after parallel runs, set `wall_s`."""
        names = [summary.device.split(" + ") for summary in (self, other) if summary.device]
        self.device = " + ".join(sorted(set().union(*names))) or None
        self.mode = other.mode if other.device else self.mode
        self.readers = max(self.readers, other.readers)
        self.slides |= other.slides
        self.tiles_read += other.tiles_read
        self.tiles_reused += other.tiles_reused
        for name in ("wall_s", "load_s", "encode_s", "read_s", "read_cpu_s"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for encoder, precision in other.precision.items():
            self.note_precision(encoder, precision)
        for name, seconds in other.model_s.items():
            self.add(name, other.tiles[name], seconds, other.device_s[name])

    def rate(self, encoder: str) -> float:
        """Returns the model's own tiles a second, on one accelerator or on all of a CPU's cores."""
        return self.tiles[encoder] / self.device_s[encoder]

    def public(self) -> dict[str, Any]:
        return vars(self) | {"slides": len(self.slides)}

    def _bottleneck(self) -> str:
        """Says what set the pace, and what would raise it."""
        if self.load_s > self.encode_s:
            return f"Starting up took most of the time ({self.load_s:.1f} s)."
        busy = min(1, sum(self.device_s.values()) / self.encode_s)
        shortcut = {Mode.EXACT: ", or drop --exact", Mode.DEFAULT: ", or --fast"}.get(self.mode, "")
        if busy >= _BUSY_SHARE:
            if str(self.device).startswith("cpu"):
                advice = f"use a GPU{shortcut}"
            else:
                advice = f"use more GPUs{shortcut if self.mode == Mode.EXACT else ''}"
            return f"The model was the limit, busy {busy:.0%} of the time. To go faster, {advice}."
        verdict = f"The readers were the limit: the model was busy {busy:.0%} of the time."
        if self.read_cpu_s < _DECODING_SHARE * self.read_s:
            return f"{verdict} They mostly waited for storage, so put the slides on a faster disk."
        return f"{verdict} To go faster, use more cores{shortcut}."

    def __str__(self) -> str:
        reused = ""
        if self.tiles_reused:
            reused = (
                f" The cache had {self.tiles_reused:,} tiles from an earlier tissue rule, or from "
                "a run without masks."
            )
        if not self.tiles_read:
            return f"Encoded 0 tiles: there was nothing new to encode.{reused}"
        models = ", ".join(
            f"{name} {seconds:.1f} s in {self.precision[name]}"
            for name, seconds in self.device_s.items()
        )
        return (
            f"Encoded {self.tiles_read:,} tiles of {len(self.slides):,} slide(s) in "
            f"{self.wall_s:.1f} s on {self.device} with {self.readers} reader(s): {models}."
            f"{reused} {self._bottleneck()}"
        )
