"""A store knows itself by any address, and from its copies."""

import contextlib
import shutil

import pytest
import sqlalchemy as sa

from mistral_sched.config.settings import load_settings
from mistral_sched.stores import open_store, store_class
from tests.support.proxy import Proxy
from tests.support.servers import connect, started
from tests.support.standby import ReplicatedPostgreSQL


def identity(url):
    store_class(url).migrations(url, load_settings()).upgrade()
    with contextlib.closing(open_store(url, load_settings())) as store:
        return store.check()[:2]


@pytest.mark.stores("sqlite")
def test_a_file_is_the_same_by_a_link_and_not_as_a_copy(url, tmp_path):
    (tmp_path / "link.db").symlink_to(tmp_path / "jobs.db")
    shutil.copy(tmp_path / "jobs.db", tmp_path / "copy.db")

    assert identity(f"sqlite:///{tmp_path}/link.db") == identity(url)
    assert identity(f"sqlite:///{tmp_path}/copy.db")[0] != identity(url)[0]


@pytest.mark.stores("postgresql", "mysql")
def test_a_database_is_the_same_by_another_address_and_not_by_another_name(
    url, store_name, shared_server
):
    with Proxy(url) as proxy, shared_server(store_name).database() as other:
        assert identity(proxy.url) == identity(url)
        assert identity(other)[0] != identity(url)[0]


@pytest.mark.slow
@pytest.mark.stores("postgresql", "mysql")
def test_a_database_of_the_same_name_on_another_server_differs(url, own_server):
    name = sa.make_url(url).database
    with connect(own_server.url) as admin:
        admin.exec_driver_sql(f"CREATE DATABASE {name}")
    twin = sa.make_url(own_server.url).set(database=name).render_as_string(hide_password=False)

    assert identity(twin) != identity(url)


@pytest.mark.slow
@pytest.mark.stores("etcd")
def test_etcd_is_known_by_its_prefix_and_its_cluster(url, etcd):
    prefix = sa.make_url(url).database
    assert identity(url.replace("etcd3://", "etcd3+http://")) == identity(url)
    assert identity(f"{url}-other")[0] != identity(url)[0]
    twin = identity(f"etcd3://{sa.make_url(etcd.url).host}:{sa.make_url(etcd.url).port}/{prefix}")
    assert (twin[0] == identity(url)[0], twin[1] == identity(url)[1]) == (True, False)


@pytest.mark.slow
def test_a_failover_leaves_the_database_the_same():
    with started(ReplicatedPostgreSQL()) as pair, pair.database() as url:
        before = identity(url)
        pair.primary.kill()
        pair.promote()

        assert identity(url)[0] == before[0]


@pytest.mark.stores("postgresql")
def test_an_account_with_few_rights_can_read_it(url, sql):
    role = f"{sa.make_url(url).database}_reader"
    sql.exec_driver_sql(f"CREATE ROLE {role} LOGIN PASSWORD 'x' IN ROLE pg_read_all_data")
    limited = sa.make_url(url).set(username=role, password="x").render_as_string(False)
    try:
        with contextlib.closing(open_store(limited, load_settings())) as store:
            assert store.check()[:2] == identity(url)
    finally:
        sql.exec_driver_sql(f"DROP ROLE {role}")
