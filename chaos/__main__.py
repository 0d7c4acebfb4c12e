"""Run engines under load and a seeded schedule of faults, and check their history."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from chaos import checker, report
from chaos.faults import FAULTS
from chaos.history import History
from chaos.rigs import RIGS
from chaos.run import run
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


def _passes(rig: str, args: argparse.Namespace) -> bool:
    args.output.mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix=f"{rig}-", dir=args.output)).resolve()
    workloads = run(rig, directory, args)
    history = History.read(directory)
    rules = [*checker.RULES, *(rule for name in workloads for rule in WORKLOADS[name].rules)]
    violations = checker.check(history, rules)
    text = report.markdown(f"{rig}, seed {args.seed}", history, violations)
    (directory / "report.md").write_text(text)
    if args.without_fencing:
        passed = bool(violations[checker.effects_exactly_once.__name__])
        verdict = "The checker caught it." if passed else "FAILED: the checker saw nothing."
    else:
        passed = not any(violations.values())
        verdict = "Passed." if passed else "FAILED."
    print(f"{text}\n{verdict} The history and the logs are in {directory}\n", flush=True)
    return passed


def main() -> int:
    args = _parser().parse_args()
    try:
        failed = [rig for rig in args.rig if not _passes(rig, args)]
    except ServerMissingError as error:
        sys.exit(f"{error}; install the server, or leave its rig out with --rig")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
