"""Run the scenarios round by round, with the contenders interleaved, and write the report."""

from __future__ import annotations

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import release, report
from benchmarks.checks import BenchmarkError
from benchmarks.contenders import CONTENDERS, OURS, RELEASED
from benchmarks.databases import Databases
from benchmarks.scenarios import RATE, SCENARIOS, Figures, Scenario
from benchmarks.trial import Trial
from tests.support.servers import ServerMissingError

_ENTRIES = CONTENDERS | RELEASED


class Benchmark:
    def __init__(self, databases: Databases, quick: bool, typed: bool) -> None:
        self.results: dict[str, dict[str, list[Figures]]] = {}
        self.failures = 0
        self._databases = databases
        self._quick = quick
        self._typed = typed
        self._best: dict[tuple[str, str], dict[str, Any]] = {}

    def measure(self, scenario: str, name: str, progress: str) -> None:
        began = time.monotonic()
        try:
            figures = self._trial(scenario, name, self._options(scenario, name))
        except (BenchmarkError, ServerMissingError) as error:
            self.failures += 1
            summary = f"FAILED: {error}"
        else:
            self.results[scenario][name].append(figures)
            summary = report.one_line(figures)
        took = time.monotonic() - began
        print(f"{progress} {scenario:14} {name:22} {took:4.0f} s  {summary}", file=sys.stderr)

    def _options(self, scenario: str, name: str) -> dict[str, Any]:
        """The trials that choose among variants do not count: the best of three would flatter."""
        variants = _ENTRIES[name].variants
        if len(variants) == 1 or self._quick or not SCENARIOS[scenario].tuned:
            return variants[0]
        if (scenario, name) not in self._best:
            self._best[scenario, name] = max(
                variants, key=lambda options: self._trial(scenario, name, options)[RATE]
            )
        return self._best[scenario, name]

    def _trial(self, scenario: str, name: str, options: dict[str, Any]) -> Figures:
        entry = _ENTRIES[name]
        with (
            self._databases.fresh(entry.store, released=entry.released) as db,
            Trial(entry, options, db, self._quick, self._typed) as trial,
        ):
            return SCENARIOS[scenario].run(trial) | {report.OPTIONS: options}


def _chosen(scenario: Scenario, args: argparse.Namespace) -> list[str]:
    wanted = args.contender or (OURS if args.beside_release else CONTENDERS)
    names = [name for name in scenario.contenders if name in wanted]
    if not (args.beside_release and scenario.in_release):
        return names
    return [each for name in names for each in (name, name + release.SUFFIX) if each in _ENTRIES]


def run(args: argparse.Namespace) -> tuple[dict[str, Any], int]:
    rounds = args.rounds or (1 if args.quick else 3)
    with Databases(args.url) as databases:
        benchmark, steps = Benchmark(databases, args.quick, not args.beside_release), []
        for number in range(rounds):
            for key in args.scenario or SCENARIOS:
                scenario = SCENARIOS[key]
                names = _chosen(scenario, args)
                names = [name for name in names if _ENTRIES[name].repeated or not number]
                if names and (scenario.repeated or not number):
                    benchmark.results.setdefault(key, {name: [] for name in names})
                    order = names[::-1] if number % 2 else names
                    steps += [(key, order)] if scenario.together else [(key, [n]) for n in order]
        for index, (key, names) in enumerate(steps, 1):
            progress = f"[{index}/{len(steps)}]"
            with ThreadPoolExecutor(len(names)) as pool:
                for done in [pool.submit(benchmark.measure, key, n, progress) for n in names]:
                    done.result()
        setting = report.setting(databases.versions, rounds, args.quick)
    return {"setting": setting, "results": benchmark.results}, benchmark.failures


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("-s", "--scenario", nargs="+", choices=SCENARIOS, help="default: all")
    parser.add_argument("-c", "--contender", nargs="+", choices=CONTENDERS, help="default: all")
    parser.add_argument(
        "--url",
        action="append",
        default=[],
        help="a PostgreSQL or MariaDB server on which to create throwaway databases "
        "(default: start one from the installed binaries)",
    )
    parser.add_argument(
        "--beside-release",
        action="store_true",
        help=f"{release.HELP}, and leave out the peers unless --contender names them",
    )
    parser.add_argument("--rounds", type=int, help="default: 3, or 1 with --quick")
    parser.add_argument("--quick", action="store_true", help="tiny loads, to see that it all works")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build/bench"),
        metavar="DIRECTORY",
        help="its results of other scenarios are kept, unless the hardware or --quick differs "
        "(default: build/bench)",
    )
    args = parser.parse_args()

    document, failures = run(args)
    if not document["results"]:
        parser.error("none of these contenders takes part in these scenarios")
    args.output.mkdir(parents=True, exist_ok=True)
    stored = args.output / "results.json"
    if stored.exists():
        document = report.updated(json.loads(stored.read_text()), document)
    stored.write_text(json.dumps(document))
    markdown = report.markdown(document)
    (args.output / "results.md").write_text(markdown)
    from benchmarks import charts  # here, because matplotlib is slow to import

    charts.draw(document["results"], args.output)
    print(f"{markdown}\nJSON, Markdown and charts are in {args.output}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
