"""The built-in models, protocols, metrics and readers. They register as a third party's do."""

from slidebench import (
    Metric,
    ProtocolSpec,
    SlideEncoderSpec,
    SlideReaderSpec,
    TileEncoderFamily,
    TileEncoderSpec,
    hookimpl,
)
from slidebench.slides.reader_choice import built_in_readers
from slidebench.targets.metrics import RANKABLE
from slidebench_plugins import protocols, slide_encoders, tile_encoders


@hookimpl
def slidebench_tile_encoders() -> list[TileEncoderSpec | TileEncoderFamily]:
    return [*tile_encoders.SPECS]


@hookimpl
def slidebench_slide_encoders() -> list[SlideEncoderSpec]:
    return slide_encoders.SPECS


@hookimpl
def slidebench_protocols() -> list[ProtocolSpec]:
    return protocols.SPECS


@hookimpl
def slidebench_metrics() -> list[Metric]:
    return [*RANKABLE]


@hookimpl
def slidebench_slide_readers() -> list[SlideReaderSpec]:
    return [*built_in_readers()]
