"""Real Mistral services, on MariaDB or Galera, and RabbitMQ."""

import pytest

from tests.in_mistral.site import OURS, PATIENCE, Site
from tests.support.balancer import Balancer
from tests.support.galera import GaleraCluster
from tests.support.rabbitmq import started_rabbitmq
from tests.support.servers import started
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(600)

WORKFLOWS = """
version: '2.0'

policies:
  input: [wait]
  tasks:
    waits:
      wait-before: <% $.wait %>
      action: std.noop
      on-success: [retries, joins]
    times_out:
      timeout: <% $.wait %>
      action: std.async_noop
      on-error: joins
    retries:
      retry: {count: 2, delay: 1}
      action: std.fail
      on-error: joins
    joins:
      join: all
      action: std.noop

pause:
  input: [wait]
  tasks:
    waits:
      wait-before: <% $.wait %>
      action: std.noop
"""
CONTINUE = "mistral.engine.policies._continue_task"
TABLES = {
    "legacy": ("delayed_calls_v2", "target_method_name"),
    "default": ("scheduled_jobs_v2", "func_name"),
    OURS: ("scheduled_jobs", "func_name"),
}


@pytest.fixture(scope="module")
def broker():
    with started_rabbitmq() as broker:
        yield broker


@pytest.fixture
def database(request, shared_server):
    if getattr(request, "param", "mariadb") == "mariadb":
        with shared_server("mysql").database() as url:
            yield url
        return
    # Mistral locks its own rows with SELECT ... FOR UPDATE, which holds on one node only.
    with (
        started(GaleraCluster()) as galera,
        galera.database() as url,
        Balancer(galera.nodes, spread=False) as balancer,
    ):
        yield balancer.proxy(url).url


@pytest.fixture
def site(database, broker, tmp_path):
    with Site(database, broker.transport_url, tmp_path) as site:
        yield site
        print(site.logs())  # pytest shows it if the test failed


def open_site(site, scheduler_type, **options):
    site.configure(scheduler_type, **options)
    site.install()
    site.start_api()
    site.define(WORKFLOWS)


def start_waiting(site, workflow, wait):
    execution = site.execute(workflow, wait=wait)
    wait_until(lambda: site.tasks(execution).get("waits") == ("DELAYED", 0), PATIENCE)
    return execution


def holders(site):
    """The schedulers whose tables hold the job that ends a wait."""
    return [
        name
        for name, (table, column) in TABLES.items()
        if site.rows(f"SELECT 1 FROM {table} WHERE {column} = :name", name=CONTINUE)
    ]


@pytest.mark.parametrize("database", ["mariadb", "galera"], indirect=True)
def test_workflows_finish_after_the_engine_with_their_jobs_is_killed(site):
    # Nothing polls or steals here: the survivor has to notice the death.
    open_site(site, OURS, fixed_delay=3600, pickup_job_after=3600)
    engines = dict(zip("ab", site.start_engines("ab"), strict=True))
    executions = [start_waiting(site, "policies", wait=25) for _ in range(3)]
    # A message that an engine has taken dies with it, whatever the scheduler. So let all settle.
    for execution in executions:
        wait_until(lambda e=execution: site.tasks(e).get("times_out") == ("RUNNING", 1), PATIENCE)

    [(victim, _), *_] = site.rows(
        """SELECT n.name, count(*) FROM scheduled_jobs j JOIN scheduler_nodes n ON j.owner = n.id
        WHERE j.func_name = :name AND j.captured_at IS NULL GROUP BY 1 ORDER BY 2 DESC""",
        name=CONTINUE,
    )
    engines.pop(victim).kill()
    assert {site.tasks(execution)["waits"] for execution in executions} == {("DELAYED", 0)}

    for execution in executions:
        assert site.outcome(execution) == "SUCCESS"
        assert site.tasks(execution) == {
            "waits": ("SUCCESS", 1),
            "times_out": ("ERROR", 1),
            "retries": ("ERROR", 3),
            "joins": ("SUCCESS", 1),
        }
    assert site.rows("SELECT name FROM scheduler_nodes") == [(name,) for name in engines]
    assert site.rows("SELECT error FROM scheduled_jobs WHERE error IS NOT NULL") == []

    # The API process schedules too, though it runs no engine.
    site.request("PUT", "/maintenance", '{"status": "PAUSED"}')
    wait_until(lambda: site.request("GET", "/maintenance")["status"] == "PAUSED", PATIENCE)


@pytest.mark.parametrize("theirs", ["legacy", "default"])
def test_a_waiting_workflow_survives_the_switch_and_the_rollback(site, theirs):
    open_site(site, theirs)
    [engine] = site.start_engines("a")
    before = start_waiting(site, "pause", wait=12)
    engine.stop()
    assert holders(site) == [theirs]

    site.configure(OURS)
    [engine] = site.start_engines("a")
    assert site.outcome(before) == "SUCCESS"
    hand_back = ("mistral-sched", "mistral", "hand-back", "--to", theirs)
    assert "engines still run on a;" in site.run(*hand_back, status=1)
    after = start_waiting(site, "pause", wait=12)
    engine.stop()
    assert holders(site) == [OURS]

    site.configure(theirs, pickup_job_after=1)
    site.run(*hand_back)
    assert holders(site) == [theirs]
    site.start_engines("a")
    assert site.outcome(after) == "SUCCESS"
    assert site.tasks(before) == site.tasks(after) == {"waits": ("SUCCESS", 1)}
