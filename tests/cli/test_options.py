import inspect
import re
from typing import get_args

import pytest
from typer.core import TyperOption
from typer.main import get_command
from typer.models import OptionInfo

from slidebench.cli import app


def commands(group, words=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*words, name))
        else:
            yield " ".join([*words, name]), command


COMMANDS = dict(commands(get_command(app)))


def test_no_option_silently_keeps_its_last_value(cli, monkeypatch):
    built = get_command(app)  # Once, since building it takes longer than a refusal.
    monkeypatch.setattr("typer.main.get_command", lambda _: built)
    tried = set()
    for line, command in COMMANDS.items():
        for option in (param for param in command.params if isinstance(param, TyperOption)):
            if not option.multiple and not option.is_flag:
                flag = option.opts[0]
                outcome = cli(f"{line} {flag} 1 {flag}=2")
                assert outcome.code == 2 and f"{flag} takes one value" in outcome.err
                tried.add(f"{line} {flag}")
    assert tried > {
        "run --out",
        "run --protocol",
        "embed --encoder",
        "cache prune --unused-for",
    }


@pytest.mark.parametrize("option", ["--set", "--weights"])
def test_a_repeated_key_is_refused(option, cli):
    outcome = cli(f"run --encoder mean:f --task task.yaml {option} c=1 {option} c=2")
    assert outcome.code == 2 and f"{option} gives 'c' twice" in outcome.err


def test_a_flag_may_be_repeated(cli):
    assert cli("cache info --json --json").json["size"] == 0


def test_options_have_the_same_names_on_every_typer():
    """Typer 0.27 names an option `--NAME` after its metavar, if that is the parameter's name."""
    for command in COMMANDS.values():
        options = {param.name: param for param in command.params}
        for name, parameter in inspect.signature(
            inspect.unwrap(command.callback)
        ).parameters.items():
            for info in get_args(parameter.annotation):
                if isinstance(info, OptionInfo):
                    assert re.fullmatch("--[a-z-]+", options[name].opts[0])
                    is_named = isinstance(info.default, str)
                    assert is_named or (info.metavar or "").lower() != name, name
