"""The whole plugin surface. A package joins through the `slidebench` entry-point group."""

from collections.abc import Iterable

import pluggy

from slidebench.plugin.specs import (
    BuiltinTask,
    ProtocolSpec,
    SlideEncoderSpec,
    SlideReaderSpec,
    TileEncoderFamily,
    TileEncoderSpec,
)
from slidebench.targets.metrics import Metric

GROUP = "slidebench"
hookimpl = pluggy.HookimplMarker(GROUP)
hookspec = pluggy.HookspecMarker(GROUP)


@hookspec
def slidebench_tile_encoders() -> Iterable[TileEncoderSpec | TileEncoderFamily]:
    """Models that turn a tile into a vector."""
    return ()


@hookspec
def slidebench_slide_encoders() -> Iterable[SlideEncoderSpec]:
    """Models that turn a case's tile features into a vector."""
    return ()


@hookspec
def slidebench_protocols() -> Iterable[ProtocolSpec]:
    """Ways to fit a predictor."""
    return ()


@hookspec
def slidebench_metrics() -> Iterable[Metric]:
    """Scores that a task may rank by."""
    return ()


@hookspec
def slidebench_slide_readers() -> Iterable[SlideReaderSpec]:
    """Ways to get pixels from a slide's file."""
    return ()


@hookspec
def slidebench_tasks() -> Iterable[BuiltinTask]:
    """Task files that run by name."""
    return ()
