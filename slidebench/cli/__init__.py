"""The command line: parse, call, print. Handlers import what they need, so help is quick."""

import atexit
import gc
import logging
import signal
import sys

import typer

from slidebench.allocator import reuse_freed_memory
from slidebench.cli import cache, plugins, reports, work
from slidebench.cli.options import Command
from slidebench.errors import UserError
from slidebench.terminal import log, printable
from slidebench.version import VERSION

app = typer.Typer(
    help="Benchmark slide encoders in computational pathology.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(work.init, work.run, reports.leaderboard, reports.figures, reports.heatmap),
    *(work.extract, work.embed, work.pretrain, work.download),
):
    app.command(cls=Command)(command)
app.command("list", cls=Command)(plugins.show)
app.add_typer(plugins.app, name="plugin")
app.add_typer(cache.app, name="cache")


@app.callback(invoke_without_command=True)
def _options(version: bool = typer.Option(False, "--version", help="Show the version.")) -> None:
    if version:
        print(VERSION)
        raise typer.Exit


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar swaps the stream to stay below the text.
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        print(prefix + printable(record.getMessage()), file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    atexit.register(gc.freeze)  # The last collection over torch's objects takes a second.
    reuse_freed_memory()
    handler = _StandardError()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    # A scheduler's SIGTERM unwinds like Ctrl-C, so that finished work is saved.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(arguments, prog_name="slidebench")
    except (UserError, OSError) as error:
        log.error("%s", error)
        sys.exit(2)
    finally:
        signal.signal(signal.SIGTERM, before)
        log.removeHandler(handler)
