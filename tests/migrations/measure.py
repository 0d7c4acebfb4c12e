"""Times an upgrade of a million jobs beside a writer: python -m tests.migrations.measure"""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from mistral_sched.stores.sql import migrate
from tests.support.servers import MariaDB, PostgreSQL, connect

INTO = "INSERT INTO scheduled_jobs (id, run_at, func_name)"
MILLION = {
    PostgreSQL: "SELECT lpad(n::text, 36, '0'), 4e9 + n, 'a.b' FROM generate_series(1, 1000000) n",
    MariaDB: "SELECT lpad(seq, 36, '0'), 4e9 + seq, 'a.b' FROM seq_1_to_1000000",
}


def longest_write(url, enough):
    longest = 0
    with connect(url) as sql:
        while not enough.wait(0.002):
            began = time.monotonic()
            sql.exec_driver_sql(f"{INTO} VALUES ('{uuid.uuid4()}', 4e9, 'a.b')")
            longest = max(longest, time.monotonic() - began)
    return longest


def measure(kind):
    with kind(durable=True) as server, server.database() as url, ThreadPoolExecutor() as threads:
        migrate.upgrade(url, to="0001")
        with connect(url) as sql:
            sql.exec_driver_sql(f"{INTO} {MILLION[kind]}")
            version = sql.dialect.server_version_info
        enough = threading.Event()
        writer = threads.submit(longest_write, url, enough)
        began = time.monotonic()
        try:
            migrate.upgrade(url)
        finally:
            enough.set()
        took = time.monotonic() - began
        print(f"{kind.__name__} {version}: {took:.1f} s, longest write {writer.result():.3f} s")


if __name__ == "__main__":
    for kind in MILLION:
        measure(kind)
