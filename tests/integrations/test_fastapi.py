"""The service in docs/how-to/expire-an-order.md, under a real uvicorn with two workers."""

import os
import socket
import subprocess
import sys

import httpx
import pytest

from tests.support.engines import PATIENCE
from tests.support.waiting import wait_until
from tests.test_docs import BLOCK, ROOT


@pytest.mark.slow
@pytest.mark.stores("postgresql")
def test_orders_expire_under_two_workers(url, sql, tmp_path):
    (_, service), *_ = BLOCK.findall((ROOT / "docs/how-to/expire-an-order.md").read_text())
    (tmp_path / "shop.py").write_text(service)
    sql.exec_driver_sql("CREATE TABLE orders (id SERIAL PRIMARY KEY, state TEXT)")

    def count(table):
        return sql.exec_driver_sql(f"SELECT count(*) FROM {table}").scalar()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, orders = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}/orders"
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "shop:app", "--workers=2", f"--fd={fd}"],
            cwd=tmp_path,
            env=os.environ | {"SHOP_DB": url.replace("://", "+asyncpg://", 1)},
            pass_fds=[fd],
        )
    try:
        wait_until(lambda: count("scheduler_nodes") == 2, PATIENCE)
        with httpx.Client(timeout=PATIENCE, trust_env=False) as client:
            for pay_within in [0.1] * 20 + [900]:
                client.post(orders, params={"pay_within": pay_within}).raise_for_status()
            wait_until(lambda: count("orders WHERE state = 'expired'") == 20)
            assert client.get(f"{orders}/21").json() == "unpaid"
    finally:
        server.terminate()
        server.wait()

    assert (count("scheduled_jobs"), count("scheduler_nodes")) == (1, 0)
