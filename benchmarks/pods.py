"""Measure the Kubernetes executor: `./run kubernetes python -m benchmarks.pods`."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.checks import check_exactly_once
from mistral_sched.stores.sql.migrate import upgrade
from tests.in_kubernetes.site import Site
from tests.support.engines import BRISK, Cluster
from tests.support.servers import PostgreSQL, Server


@contextlib.contextmanager
def deployment(server: Server, engines: int) -> Iterator[tuple[Cluster, Site]]:
    with tempfile.TemporaryDirectory() as directory, server.database() as url:
        upgrade(url)
        with Site(url, Path(directory)) as site, Cluster(url, directory) as cluster:
            cluster.options = dict.fromkeys(BRISK) | site.options() | {"queues": "default:2"}
            for _ in range(engines):
                cluster.start()
            yield cluster, site


def one_by_one(cluster: Cluster, site: Site) -> None:
    to_pod, to_job = [], []
    for number in range(10):
        due = cluster.engines[0].schedule(cluster.job(str(number), run_after=1)).run_at.timestamp()
        started = cluster.journal.wait_for("start", str(number)).time
        created = site.proxy.seen("POST")[-1].answered_at
        to_pod.append(1000 * (created - due))
        to_job.append(started - created)
        site.wait_for_no_pods()
    _show("From due to the pod's creation", f"{statistics.median(to_pod):.0f} ms")
    _show("From there to the job's first line", f"{statistics.median(to_job):.1f} s")


def requests_per_job(cluster: Cluster, site: Site, jobs: int) -> None:
    before, names = len(site.proxy.requests), [f"job-{number}" for number in range(jobs)]
    cluster.client.schedule_many(map(cluster.job, names))
    for name in names:
        cluster.journal.wait_for("end", name)
    site.wait_for_no_pods()
    started = [event.name for event in cluster.journal.events("start") if event.name in names]
    check_exactly_once(names, started)
    figure = f"{(len(site.proxy.requests) - before) / jobs:.2f}"
    _show(f"API requests a job: {jobs} jobs, engines: {len(cluster.engines)}", figure)


def idle(site: Site, engines: int) -> None:
    before = len(site.proxy.requests)
    time.sleep(60)
    _show(
        "API requests of an idle engine, a minute",
        f"{(len(site.proxy.requests) - before) / engines:.1f}",
    )


def _show(measure: str, figure: str) -> None:
    print(f"| {measure} | {figure} |", flush=True)


def main() -> None:
    print("| Measure | Figure |\n|---|---|")
    with PostgreSQL(durable=True) as server:
        with deployment(server, 1) as (cluster, site):
            one_by_one(cluster, site)
            requests_per_job(cluster, site, 10)
        with deployment(server, 3) as (cluster, site):
            requests_per_job(cluster, site, 30)
            idle(site, 3)


if __name__ == "__main__":
    main()
