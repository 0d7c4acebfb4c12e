"""Run engines under load and a seeded schedule of faults, and check their history."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from chaos.faults import FAULTS
from chaos.rigs import RIGS
from chaos.verdict import passes
from chaos.workloads import WORKLOADS
from tests.support.servers import ServerMissingError


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    for name, choices in (("--rig", RIGS), ("--workload", WORKLOADS), ("--fault", FAULTS)):
        usual = [choice for choice in choices if choice != "kubernetes"]  # it needs a cluster
        parser.add_argument(name, nargs="+", choices=choices, default=usual, help="default: all")
    for name, default, meaning in (
        ("--jobs", 100_000, "at least this many on each rig"),
        ("--faults", 200, "at least this many on each rig"),
        ("--engines", 3, "processes, besides one client"),
        ("--seed", 1, "of the schedule of faults"),
    ):
        parser.add_argument(
            name, type=_positive, default=default, help=f"{meaning} (default: {default})"
        )
    parser.add_argument(
        "--without-fencing",
        action="store_true",
        help="test the checker: break the engines, and succeed only if it catches them",
    )
    parser.add_argument("--output", type=Path, default=Path("build/chaos"), metavar="DIRECTORY")
    return parser


def main() -> int:
    args = _parser().parse_args()
    try:
        verdicts = [passes(rig, args) for rig in args.rig]
    except ServerMissingError as error:
        sys.exit(f"{error}; install the server, or leave its rig out with --rig")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
