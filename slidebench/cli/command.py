"""The class of every command."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption

from slidebench.errors import raise_all


class Command(TyperCommand):
    """It refuses a repeated option that takes one value, where typer would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        options = Counter(option for option in given if isinstance(option, TyperOption))
        raise_all(
            [
                f"{option.opts[0]} takes one value, and was given {count} times. "
                "Keep one, or run the command once for each."
                for option, count in options.items()
                if count > 1 and not option.multiple and not option.is_flag
            ]
        )
        return super().parse_args(ctx, args)
