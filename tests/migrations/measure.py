"""Times the upgrade of format 0002: python -m tests.migrations.measure [JOBS]"""

import sys
import time

from mistral_sched.stores.sql import migrate
from tests.support.servers import MariaDB, PostgreSQL, connect

NUMBERS = {PostgreSQL: "generate_series(1, {}) seq", MariaDB: "seq_1_to_{}"}
# Of ten jobs, one is plain and nine are typed. Five of those have more options.
FILL = """
INSERT INTO scheduled_jobs
  (id, run_at, func_name, arguments, {key}, serial, priority, queue, controls)
SELECT lpad(concat(seq), 36, '0'), 4e9 + seq, 'shop.orders.expire',
  concat('{{"order_id":', seq, ',"reason":"unpaid"}}'),
  CASE WHEN mod(seq, 10) IN (1, 2) THEN concat('order-', seq) END,
  mod(seq, 10) = 2,
  CASE mod(seq, 10) WHEN 3 THEN 5 ELSE 0 END,
  CASE mod(seq, 10) WHEN 3 THEN 'mail' WHEN 4 THEN '~CIWFS4EDXVBY~default' ELSE 'default' END,
  CASE mod(seq, 10)
    WHEN 0 THEN NULL
    WHEN 1 THEN concat('{{"if_waiting":"skip","typed":true,"key":"order-', seq, '"}}')
    WHEN 2 THEN concat('{{"serial":true,"typed":true,"key":"order-', seq, '"}}')
    WHEN 3 THEN '{{"priority":5,"timeout":30.0,"queue":"mail","typed":true,"key":null}}'
    WHEN 4 THEN '{{"limit":["acme",3,null,1.0],"typed":true,"key":null}}'
    WHEN 5 THEN '{{"retry":[5,1.0,2.0,3600.0],"keep":600.0,"typed":true,"key":null}}'
    ELSE '{{"typed":true,"key":null}}'
  END
FROM {numbers}
"""


def measure(kind, jobs):
    with kind(durable=True) as server, server.database() as url:
        migrate.upgrade(url, to="0002")
        with connect(url) as sql:
            key = sql.dialect.identifier_preparer.quote("key")
            sql.exec_driver_sql(FILL.format(key=key, numbers=NUMBERS[kind].format(jobs)))
            version = ".".join(map(str, sql.dialect.server_version_info))
        began = time.monotonic()
        migrate.upgrade(url)
        print(f"{kind.__name__} {version}: {jobs:,} jobs in {time.monotonic() - began:.1f} s")


if __name__ == "__main__":
    for kind in NUMBERS:
        measure(kind, int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
