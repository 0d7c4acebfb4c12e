"""The statements that read jobs, which every thread shares."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import sqlalchemy as sa

from mistral_sched.stores.sql import reads
from mistral_sched.stores.sql.schema import jobs


def test_threads_that_compile_a_new_statement_together_get_all_its_columns(request):
    """SQLAlchemy before 2.0.38 could give one of them `SELECT FROM`, which was then cached."""
    usual = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(usual))
    sys.setswitchinterval(1e-6)
    search = SimpleNamespace(order="id", reverse=False)

    with ThreadPoolExecutor(4) as threads:
        for _ in range(20):
            statement = reads._merge([sa.select(jobs)] * 4, search)
            assert len(set(threads.map(str, [statement] * 4))) == 1
