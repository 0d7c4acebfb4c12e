"""Hosts that own their migrations."""

import pytest
import sqlalchemy as sa
from alembic import command, config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from mistral_sched import ConfigError, create_scheduler, migrations
from mistral_sched.stores.migrations import REVISION
from mistral_sched.stores.sql import migrate
from tests.migrations.common import assert_runs_a_job, current, engine_of, execute, restore, tables
from tests.released import stored_0002
from tests.support.servers import connect

ENV = """
from alembic import context

context.configure(connection=context.config.attributes["connection"])
with context.begin_transaction():
    context.run_migrations()
"""
SCRIPT = """
import sqlalchemy as sa
from alembic import context, op

from mistral_sched import migrations

revision, down_revision = "host", None

def upgrade():
    migrations.upgrade(op.get_bind(), to="0001")
    migrations.upgrade(op.get_bind())
    assert not context.is_offline_mode()
    op.create_table("orders", sa.Column("id", sa.Integer))
"""


def test_a_hosts_script_can_upgrade_and_go_on(empty_url, tmp_path):
    (tmp_path / "versions").mkdir()
    (tmp_path / "env.py").write_text(ENV)
    (tmp_path / "versions" / "host.py").write_text(SCRIPT)
    with engine_of(empty_url).connect() as connection:
        options = config.Config(attributes={"connection": connection})
        options.set_main_option("script_location", str(tmp_path))
        command.upgrade(options, "head")

    assert "orders" in tables(empty_url)
    assert execute(empty_url, "SELECT * FROM alembic_version") == [("host",)]
    assert current(empty_url) == REVISION
    assert_runs_a_job(create_scheduler(empty_url))


def test_a_host_converts_the_jobs_of_the_last_release(empty_url):
    restore(empty_url, "0002")
    with engine_of(empty_url).begin() as connection:
        assert migrations.upgrade(connection, to="0002") == "0002"
        assert migrations.upgrade(connection, to="0003") == "0003"
        assert migrations.upgrade(connection, to="0002") == "0003"

    stored_0002.assert_all_holds(empty_url)


@pytest.mark.parametrize("writes_first", [False, True])
def test_the_callers_transaction_is_never_committed(empty_url, store_name, writes_first):
    execute(empty_url, "CREATE TABLE orders (id INTEGER)")
    with engine_of(empty_url).connect() as connection:
        if writes_first:
            connection.exec_driver_sql("INSERT INTO orders VALUES (1)")
        assert migrations.upgrade(connection) == REVISION
        connection.rollback()

    assert execute(empty_url, "SELECT * FROM orders") == []
    assert current(empty_url) == (REVISION if store_name == "mysql" else None)


def test_a_connection_in_autocommit_mode_works(empty_url):
    with connect(empty_url) as connection:
        migrations.upgrade(connection)
        assert current(empty_url) == REVISION


@pytest.mark.stores("postgresql")
def test_the_callers_settings_are_put_back(empty_url):
    theirs = {"schema_translate_map": {None: "tenant"}}
    settings = "SELECT current_setting('search_path'), current_setting('lock_timeout')"
    with engine_of(empty_url, execution_options=theirs).begin() as connection:
        before = connection.exec_driver_sql(settings).one()
        migrations.upgrade(connection, schema="Jobs")
        assert connection.exec_driver_sql(settings).one() == before
        assert connection.get_execution_options() == theirs

    assert tables(empty_url) == set()
    assert_runs_a_job(create_scheduler(empty_url, schema="Jobs"))


@pytest.mark.stores("sqlite")
def test_bad_arguments_are_refused(empty_url):
    with pytest.raises(ConfigError, match="must be a SQLAlchemy Connection, not Engine"):
        migrations.upgrade(engine_of(empty_url))
    with connect(empty_url) as connection:
        with pytest.raises(ConfigError, match="no revision 'head'"):
            migrations.upgrade(connection, to="head")
        with pytest.raises(ConfigError, match="schema works only on PostgreSQL"):
            migrations.upgrade(connection, schema="jobs")
        with pytest.raises(ConfigError, match=r"invalid value.*schema"):
            migrations.upgrade(connection, schema="two words")


def test_autogenerate_drops_only_the_hosts_own_tables(empty_url):
    migrate.upgrade(empty_url, legacy_table="my_calls")
    execute(empty_url, "CREATE TABLE obsolete (id INTEGER)")
    with connect(empty_url) as connection:
        options = {"include_object": migrations.include_object}
        context = MigrationContext.configure(connection, opts=options)
        changes = compare_metadata(context, sa.MetaData())

    assert [(kind, table.name) for kind, table in changes] == [("remove_table", "obsolete")]
