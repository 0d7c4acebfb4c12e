"""Fixtures that run a test once on each store."""

import contextlib
import functools
import gc
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
import trustme
from hypothesis import settings

from mistral_sched.config.settings import load_settings
from mistral_sched.stores import store_class
from tests.support import conda
from tests.support.brokers import broker, broker_proxy, rabbitmq  # noqa: F401
from tests.support.etcd import Etcd, fresh_prefix
from tests.support.fixtures import cluster, etcd, galera, host, journal, proxy, sql  # noqa: F401
from tests.support.galera import GaleraCluster
from tests.support.operations import cli, client, clock, fail_a_job, start_engine  # noqa: F401
from tests.support.servers import (
    PREFIX,
    MariaDB,
    MySQL,
    PostgreSQL,
    ServerMissingError,
    fresh_database,
    started,
)

SERVERS = {"postgresql": PostgreSQL, "mysql": MariaDB, "etcd": Etcd}
STORES = ("sqlite", *SERVERS)
SQL_STORES = STORES[:3]
# What `--server` can put in MariaDB's place, and what it can install.
MYSQL_SERVERS = {"galera": GaleraCluster, "mysql-server": MySQL}
PACKAGES = ("mysql-server", "postgresql", "rabbitmq-server")
TEMPLATES = pytest.StashKey[str]()

# These have tox environments of their own, which name them.
collect_ignore = ["in_kubernetes", "in_mistral", "under_eventlet"]

# The same examples on every run, and no verdicts that depend on the machine's load.
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")
# New examples on every run, and ten times as many. `--hypothesis-seed` replays a run.
settings.register_profile(
    "thorough", settings.default, derandomize=False, max_examples=10 * settings.default.max_examples
)


def pytest_addoption(parser):
    parser.addoption(
        "--server",
        default="",
        help="test on another server: galera, or PACKAGE=VERSION from conda-forge, "
        f"where PACKAGE is one of {', '.join(PACKAGES)}",
    )


def pytest_configure(config):
    _choose_server(config)
    if worker := getattr(config, "workerinput", None):
        config.stash[TEMPLATES] = worker["templates"]
    else:
        directory = tempfile.TemporaryDirectory(prefix="mistral-sched-")
        config.add_cleanup(directory.cleanup)
        config.stash[TEMPLATES] = directory.name


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["templates"] = node.config.stash[TEMPLATES]


def _choose_server(config):
    choice = config.getoption("server", "")
    package, _, version = choice.partition("=")
    if choice not in ("", "galera") and not (package in PACKAGES and version):
        raise pytest.UsageError(f"--server takes galera, or one of {PACKAGES} and =VERSION")
    SERVERS["mysql"] = MYSQL_SERVERS.get(package, MariaDB)
    if version:
        try:
            os.environ[PREFIX] = str(conda.install(package, version))
        except ServerMissingError as error:
            raise pytest.UsageError(error) from None


def pytest_report_header(config):
    package, _, version = config.getoption("server", "").partition("=")
    name = conda.installed_as(Path(os.environ[PREFIX]), package) if version else package
    return [f"server: {name}"] if name else []


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # One worker runs them all, so that there is one broker and a test may restart it.
        if "rabbitmq" in item.fixturenames and item.path.parent.name != "in_mistral":
            item.add_marker(pytest.mark.xdist_group("rabbitmq"))
        params = item.callspec.params if hasattr(item, "callspec") else {}
        legacy = item.path.name == "test_conformance.py" and "legacy" in params.values()
        if legacy and params.get("store_name") != "postgresql":
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the modules and tests again


def pytest_generate_tests(metafunc):
    """Give `store_name` each SQL store; with `any_store` each store; or those in `stores`."""
    if "store_name" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("stores")
    usual = STORES if metafunc.definition.get_closest_marker("any_store") else SQL_STORES
    names = marker.args if marker else usual
    if unknown := set(names) - set(STORES):
        raise ValueError(f"unknown stores {sorted(unknown)}; choose from {STORES}")
    if "own_server" in metafunc.fixturenames:
        names = [name for name in names if name in SERVERS]
    # `./run test` has time for one store, except in the conformance kit.
    quick = ["postgresql"] if "postgresql" in names else names[:1]
    if metafunc.function.__module__.startswith("mistral_sched.testing.conformance"):
        quick = names
    metafunc.parametrize(
        "store_name",
        [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names],
    )


@pytest.fixture(scope="session")
def new_server(pytestconfig):
    """A function from a store's name to a server that has not been started."""
    return lambda name: SERVERS[name](templates=pytestconfig.stash[TEMPLATES])


@pytest.fixture(scope="session")
def shared_server(new_server):
    """A function from a store's name to its server, started when first needed."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def server(name):
            if given := os.environ.get(f"MISTRAL_SCHED_TEST_{name.upper()}"):
                fresh = fresh_prefix if name == "etcd" else fresh_database
                return SimpleNamespace(url=given, database=lambda: fresh(given))
            return stack.enter_context(started(new_server(name)))

        yield server


@pytest.fixture(scope="session")
def shared_server_url(shared_server):
    return lambda name: shared_server(name).url


@pytest.fixture
def empty_url(store_name, shared_server, tmp_path):
    """The URL of a fresh database with no tables."""
    if store_name == "sqlite":
        yield f"sqlite:///{tmp_path / 'jobs.db'}"
    else:
        with shared_server(store_name).database() as url:
            yield url


@pytest.fixture(scope="session")
def new_lasting_url(shared_server, tmp_path_factory):
    """A function that makes a SQL store with the current schema, kept for the whole session."""
    with contextlib.ExitStack() as stack:

        def make(name):
            if name == "sqlite":
                return _upgraded(f"sqlite:///{tmp_path_factory.mktemp('store') / 'jobs.db'}")
            return _upgraded(stack.enter_context(shared_server(name).database()))

        yield make


@pytest.fixture(scope="session")
def template(new_lasting_url):
    """A function from a SQL store's name to that of a database to copy."""
    return functools.cache(lambda name: sa.make_url(new_lasting_url(name)).database)


@pytest.fixture
def url(request, store_name, shared_server, template, tmp_path):
    """The URL of a fresh database with the current schema: a copy, which is cheaper to make."""
    # etcd has no tables, and a Galera node might copy them before it has caught up.
    copyable = store_name != "etcd" and SERVERS.get(store_name) is not GaleraCluster
    if "empty_url" in request.fixturenames or not copyable:  # a test with both gets one database
        yield _upgraded(request.getfixturevalue("empty_url"))
    elif store_name == "sqlite":
        yield f"sqlite:///{shutil.copy(template('sqlite'), tmp_path / 'jobs.db')}"
    else:
        with fresh_database(shared_server(store_name).url, like=template(store_name)) as url:
            yield url


def _upgraded(url):
    store_class(url).migrations(url, load_settings()).upgrade()
    return url


@pytest.fixture
def own_server(store_name, new_server):
    """A running server that this test alone uses, and so may stop, kill and restart."""
    with started(new_server(store_name)) as server:
        yield server


@pytest.fixture
def tls(store_name, new_server):
    """A server with a certificate. Gives its URL, its CA's file, and another CA's."""
    with tempfile.TemporaryDirectory() as name:
        ca, other, cert, key = (f"{name}/{each}.pem" for each in ("ca", "other", "cert", "key"))
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1", common_name="127.0.0.1")  # libpq 14 reads that
        authority.cert_pem.write_to_path(ca)
        trustme.CA().cert_pem.write_to_path(other)
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        Path(key).chmod(0o600)
        Path(name).chmod(0o755)
        if Path(key).stat().st_uid == 0:  # the server then runs as nobody
            shutil.chown(key, "nobody")
        server = new_server(store_name)
        if store_name == "postgresql":
            server.settings |= {"ssl": "on", "ssl_cert_file": cert, "ssl_key_file": key}
        else:
            server.settings |= {"ssl_cert": cert, "ssl_key": key}
        with started(server), server.database() as url:
            yield _upgraded(url).partition("?")[0], ca, other
