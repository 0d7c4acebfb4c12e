"""Run engines under load and a seeded schedule of faults, and check their history."""

from __future__ import annotations

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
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
        parser.add_argument(
            name, nargs="+", choices=choices, default=list(choices), help="default: all"
        )
    for name, default, meaning in (
        ("--jobs", 100_000, "at least this many on each rig"),
        ("--faults", 200, "at least this many on each rig"),
        ("--engines", 3, "processes, besides one client"),
        ("--seed", 1, "of the schedule of faults"),
        ("--at-once", 1, "rigs to run side by side"),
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


def _verdicts(args: argparse.Namespace) -> list[bool]:
    if args.at_once == 1:
        return [passes(rig, args) for rig in args.rig]
    # Processes, since each writes one history.
    with ProcessPoolExecutor(args.at_once, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(partial(passes, args=args), args.rig))


def main() -> int:
    args = _parser().parse_args()
    try:
        return int(not all(_verdicts(args)))
    except ServerMissingError as error:
        sys.exit(f"{error}; install the server, or leave its rig out with --rig")


if __name__ == "__main__":
    sys.exit(main())
