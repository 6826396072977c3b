"""Where an extraction's time went."""

from dataclasses import dataclass, field
from typing import Any, Self


@dataclass
class ExtractionSummary:
    device: str | None = None
    workers: int = 0
    slides: set[str] = field(default_factory=set)
    tiles_read: int = 0
    wall_s: float = 0
    read_s: float = 0
    """Summed over workers, like `model_s`."""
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
        """It may differ by slide and by worker."""
        used = f"{self.precision.get(encoder, precision)} and {precision}".split(" and ")
        self.precision[encoder] = " and ".join(sorted(set(used)))

    def merge(self, other: "ExtractionSummary") -> Self:
        """Adds `other` to this one. Wall times add too: after parallel runs, set `wall_s`."""
        names = [each.device.split(" + ") for each in (self, other) if each.device]
        self.device = " + ".join(sorted(set().union(*names))) or None
        self.workers = max(self.workers, other.workers)
        self.slides |= other.slides
        self.tiles_read += other.tiles_read
        self.wall_s += other.wall_s
        self.read_s += other.read_s
        for encoder, precision in other.precision.items():
            self.note_precision(encoder, precision)
        for name, seconds in other.model_s.items():
            self.add(name, other.tiles[name], seconds, other.device_s[name])
        return self

    def rate(self, encoder: str) -> float:
        """Tiles a second through the model alone, on one accelerator or on all of a CPU's cores."""
        return self.tiles[encoder] / self.device_s[encoder]

    def public(self) -> dict[str, Any]:
        return vars(self) | {"slides": len(self.slides)}

    def __str__(self) -> str:
        if not self.tiles_read:
            return "Encoded 0 tiles: there was nothing new to encode."
        models = ", ".join(
            f"{name} {seconds:.1f} s in {self.precision[name]}"
            for name, seconds in self.model_s.items()
        )
        return (
            f"Encoded {self.tiles_read:,} tiles of {len(self.slides):,} slide(s) in "
            f"{self.wall_s:.1f} s on {self.device}. Summed over {self.workers} workers, read time "
            f"{self.read_s:.1f} s and model time {sum(self.model_s.values()):.1f} s ({models})."
        )
