"""The little that the commands add to argparse."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from mistral_sched.cli.output import complain
from mistral_sched.cli.target import Target


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break with the next new option.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        complain(f"{message} (see `{self.prog} --help`)")
        self.exit(2)


class ShowVersion(argparse.Action):
    """argparse's own would have every command look the version up."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        print("mistral-sched", metadata.version("mistral-sched"))
        parser.exit()


class Commands:
    """The subcommands of one parser."""

    def __init__(self, parser: Parser) -> None:
        self._parsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(self, name: str, run: Callable[[argparse.Namespace, Target], None]) -> Parser:
        """Add a command. The docstring of `run` is its help."""
        parser = self._parser(name, run.__doc__)
        parser.set_defaults(run=run)
        return parser

    def group(self, name: str, summary: str | None) -> Commands:
        return Commands(self._parser(name, summary))

    def _parser(self, name: str, summary: str | None) -> Parser:
        return self._parsers.add_parser(
            name, help=summary, description=summary, parents=[target_options()]
        )


def target_options() -> Parser:
    parser = Parser(prog="mistral-sched", add_help=False)
    group = parser.add_argument_group("store and options")
    group.add_argument(
        "--config-file",
        action="append",
        default=[],
        metavar="PATH",
        help="an oslo.config file; if repeated, later files win",
    )
    group.add_argument(
        "--config-dir",
        action="append",
        dest="config_file",  # one list, to keep their order
        type=Path,
        metavar="DIR",
        help="stands for the directory's *.conf files, in order of name; may be repeated",
    )
    group.add_argument(
        "--connection", metavar="URL", help="the store's URL, such as sqlite:///jobs.db"
    )
    return parser


def add_json(parser: Parser) -> Parser:
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def seconds(text: str) -> float:
    value = float(text)
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError("should be a number of seconds, 0 or more")
    return value


def moment(text: str) -> datetime:
    try:
        value = datetime.fromisoformat(text.replace("Z", "+00:00"))  # Python 3.10 knows no Z
    except ValueError:
        value = None
    if value is None or value.tzinfo is None:
        raise argparse.ArgumentTypeError(
            "should be a time with a zone, such as 2030-01-31T09:00:00Z"
        )
    return value


def count(text: str) -> int:
    value = int(text)
    if not 0 < value < 10**9:
        raise argparse.ArgumentTypeError("should be from 1 to 999999999")
    return value
