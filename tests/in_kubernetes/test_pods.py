"""The executor on a real cluster, with the RBAC and the template that we ship."""

import json
import re
from dataclasses import replace

import pytest
import yaml

from mistral_sched import JobFailed, Limit, Retry, SchedulerJob
from mistral_sched.testing.conformance import jobs as kit
from tests.executors import celery_app
from tests.executors.test_celery import Site as CelerySite
from tests.in_kubernetes import jobs, node
from tests.in_kubernetes.admin import IMAGE, shipped, use_this_machine
from tests.in_kubernetes.api_proxy import CUT, GONE, LOSE_REPLY, SILENT
from tests.in_kubernetes.site import Site
from tests.support.engines import NEVER, PATIENCE
from tests.support.redis import Redis
from tests.support.servers import started
from tests.support.waiting import wait_until
from tests.workflows.jobs import see_through_each_wait

pytestmark = pytest.mark.stores("postgresql")
RBAC = "rbac.authorization.k8s.io/v1"


@pytest.fixture
def site(cluster, url, tmp_path):
    # No timeout can stand in for what the executor must see.
    cluster.options |= {"engine_timeout": NEVER, "captured_job_timeout": NEVER, "kill_grace": 0.5}
    with Site(url, tmp_path) as site:
        yield site


@pytest.fixture
def start(cluster, site):
    return lambda **options: cluster.start(**site.options() | options)


@pytest.fixture
def command(cli, url, site, monkeypatch):
    def command(*args):
        for name, value in site.options().items():
            group = "SCHEDULER" if name == "executor" else "KUBERNETES"
            monkeypatch.setenv(f"OS_{group}__{name.upper()}", value)
        return cli(*args, "--connection", url)[1]

    return command


def soon(condition):
    return wait_until(condition, PATIENCE)


def failure_of(cluster, stored):
    with pytest.raises(JobFailed) as failed:
        cluster.client.wait(stored.id, PATIENCE)
    return failed.value.error


def created(site):
    bodies = (json.loads(request.body) for request in site.proxy.seen("POST"))
    return [body["metadata"]["name"] for body in bodies if "metadata" in body]


def attempts(journal, name, kind="start"):
    return [attempt for _, attempt in journal.runs(name, kind)]


@pytest.mark.smoke
def test_a_job_in_a_pod_postpones_itself_and_leaves_a_result(cluster, site, start):
    job = SchedulerJob.call(kit.postpone, 0.01, times=1).options(keep=NEVER)
    assert cluster.client.result(start().schedule(job).id, 2 * PATIENCE) == 2
    site.wait_for_no_pods()


def test_a_pod_restores_the_context_and_runs_only_the_applications_code(cluster, site, start):
    engine = start(context_class=f"{jobs.__name__}.Tenants")
    own = engine.schedule(SchedulerJob(func_name=jobs.whose, keep=NEVER))
    foreign = cluster.scheduler(allowed_modules="*").schedule(SchedulerJob(func_name="os.getpid"))

    assert cluster.client.result(own.id, PATIENCE) == "ada"
    assert "outside allowed_modules" in failure_of(cluster, foreign)


def test_the_controls_hold_and_the_queues_size_bounds_the_pods(cluster, journal, site, start, host):
    queue = f"{'long_' * 12}.a-."
    engine = start(queues=f"{queue}:2", node_name="\N{SNOWMAN} " * 100)

    def job(name, function=jobs.ship, **controls):
        return replace(cluster.job(name, function), queue=queue, **controls)

    timed = engine.schedule(job("timed", jobs.hang, timeout=0.2, serial=True))
    engine.schedule(job("retried", jobs.fail_once, retry=Retry(2, 0)))
    engine.schedule(job("secret-argument"))
    most = []
    soon(lambda: most.append(len(site.admin.pods())) or not cluster.client.has_scheduled_jobs())

    assert max(most) == 2
    assert failure_of(cluster, timed) == "timed out after 0.2 s"
    assert attempts(journal, "retried") == [1, 2]
    with host.connect() as connection:
        assert connection.exec_driver_sql("SELECT * FROM effects").all() == [(1,)]
    assert not any(b"secret-argument" in request.body for request in site.proxy.requests)
    site.wait_for_no_pods()
    assert (len(created(site)), len(site.proxy.seen("DELETE"))) == (4, 4)
    assert len(cluster.client.store.nodes()) == 1


@pytest.mark.stores("sqlite")
def test_sqlite_serves_one_node_and_a_limit_holds(cluster, journal, site, start):
    limit = Limit("api", concurrent=1)
    start().schedule_many(replace(cluster.job(name, seconds=1), limit=limit) for name in "ab")
    cluster.drain()

    first, second = journal.events("start")
    assert journal.wait_for("end", first.name).time < second.time


@pytest.mark.parametrize("when", ["uncreated", "pending", "running"])
def test_a_peer_adopts_the_pod_of_a_dead_engine(cluster, journal, site, start, when):
    site.proxy.down = when == "uncreated"
    if when == "pending":
        site.spec["schedulingGates"] = [{"name": "test"}]
    launcher = start()
    launcher.schedule(cluster.job("job", gate="job"))
    if when == "running":
        journal.wait_for("start")
    elif when == "pending":
        name = site.wait_for_pod()
    launcher.kill()
    site.proxy.down = False
    start()
    if when == "pending":
        soon(lambda: len(cluster.client.store.nodes()) == 1)
        pod = site.admin.pods()[name]
        pod["spec"]["schedulingGates"] = []
        site.admin.call("PUT", f"pods/{name}", pod)
    journal.wait_for("start")
    journal.open_gate("job")

    cluster.drain()
    site.wait_for_no_pods()
    assert attempts(journal, "job") == attempts(journal, "job", "end") == [1]
    assert len(created(site)) == 1


def test_celery_and_pods_are_both_adopted(cluster, journal, site):
    cluster.options |= {"broker_prefix": "both", "queues": "default:2,pods:1", "resend_after": 1}
    routes = {"default": "celery", "pods": "kubernetes"}
    with started(Redis()) as redis, CelerySite(cluster, redis.url) as celery:
        celery.worker("--pool=threads", "--concurrency=1")
        options = site.options() | {"executor": "local", "queue_executors": routes}

        def engine():
            return cluster.start(factory=celery_engine, broker=redis.url, **options)

        first = engine()
        for queue in routes:
            for name in (f"{queue}-running", f"{queue}-queued"):
                first.schedule(replace(cluster.job(name, gate="all"), queue=queue))
            journal.wait_for("start", f"{queue}-running")
        engine()
        first.kill()
        soon(lambda: [n.role for n in cluster.client.store.nodes()].count("engine") == 1)
        journal.open_gate("all")
        cluster.drain()
        site.wait_for_no_pods()

    assert list(journal.counts("start").values()) == [1] * 4


def celery_engine(url, broker, **options):
    return celery_app.make(url, broker, options)[1]


@pytest.mark.parametrize("fault", [GONE, SILENT])
def test_a_watch_is_only_a_hint(cluster, journal, site, start, fault):
    site.proxy.watches = fault
    start().schedule(cluster.job("job"))
    journal.wait_for("end")
    site.wait_for_no_pods()


def never_scheduled(site):
    site.spec["nodeSelector"] = {"no": "such-node"}


def no_image(site):
    site.container["image"] = "localhost/absent:1"


def no_secret(site):
    site.container["env"][0]["valueFrom"]["secretKeyRef"]["name"] = "absent"


def no_secret_to_mount(site):
    site.spec["volumes"].append({"name": "absent", "secret": {"secretName": "absent"}})
    site.container["volumeMounts"].append({"name": "absent", "mountPath": "/absent"})


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (never_scheduled, "Unschedulable"),
        (no_image, "ErrImageNeverPull"),
        (no_secret, 'secret "absent" not found'),
        (no_secret_to_mount, "FailedMount"),
    ],
)
def test_a_pod_that_stays_pending_costs_nothing(cluster, site, start, command, spoil, reason):
    spoil(site)
    stored = start(start_timeout=6, max_deliveries=1).schedule(cluster.job("job"))
    if spoil is never_scheduled:
        soon(lambda: f"-1 is Pending: {reason}" in command("jobs", "show", stored.id))
        assert reason in command("status")

    soon(lambda: len(created(site)) >= 3)

    job = cluster.client.get(stored.id)
    assert job.state != "failed"
    assert re.search(f"never ran it, and did not start .*{reason}", job.error)
    assert {name[-2:] for name in created(site)} == {"-1"}
    soon(lambda: cluster.client.cancel(stored.id))
    site.wait_for_no_pods()


def test_a_pod_that_its_node_rejects_costs_nothing(cluster, site, start):
    site.spec["nodeName"] = node.NAME  # which passes the scheduler by
    site.container["resources"]["requests"]["cpu"] = "1000"
    engine = start(max_deliveries=1)
    stored = engine.schedule(cluster.job("job"))
    soon(lambda: len(created(site)) >= 3)
    assert "OutOfcpu" in cluster.client.get(stored.id).error
    engine.kill()

    del site.container["resources"]["requests"]["cpu"]
    start(max_deliveries=1)
    cluster.drain()

    assert attempts(cluster.journal, "job") == [1]
    site.wait_for_no_pods()


def test_a_pod_on_another_store_says_so(cluster, site, start):
    site.container["env"][0] = {"name": "OS_DATABASE__CONNECTION", "value": "sqlite:////no.db"}
    stored = start(max_deliveries=1).schedule(cluster.job("job"))

    assert "/no.db does not exist" in failure_of(cluster, stored)


def test_passing_faults_spend_no_attempt(cluster, journal, site, start, command):
    quota = {"kind": "ResourceQuota", "metadata": {"name": "none"}, "spec": {"hard": {"pods": "0"}}}
    site.admin.create(quota)
    soon(lambda: site.admin.call("GET", "resourcequotas/none")["status"].get("used"))
    site.proxy.next_creates += [409, 429, 503, CUT]
    stored = start().schedule(cluster.job("job"))
    soon(lambda: "exceeded quota" in command("jobs", "show", stored.id))
    assert "pods wait for the quota" in command("check")
    site.admin.call("DELETE", "resourcequotas/none")
    site.proxy.next_creates.append(LOSE_REPLY)

    cluster.drain()

    assert attempts(journal, "job") == [1]
    assert len({name for name in created(site) if stored.id in name}) == 1


@pytest.mark.parametrize(
    ("code", "advice"), [(403, "may not create pods"), (422, "pod.json: .*resources")]
)
def test_a_permanent_fault_is_reported(cluster, site, start, command, code, advice):
    assert "pods can be created" in command("check")
    if code == 403:
        role = site.admin.call("GET", "roles/mistral-sched", version=RBAC)
        role["rules"][0]["verbs"].remove("create")
        site.admin.call("PUT", "roles/mistral-sched", role, RBAC)
    else:
        site.container["resources"]["requests"]["memory"] = "1Ti"
    soon(lambda: re.search(advice, command("check")))
    stored = start().schedule(cluster.job("job"))

    soon(lambda: f"cannot be created: Kubernetes answered {code}" in command("status"))
    assert cluster.client.get(stored.id).attempt == 0


def test_an_oom_kill_is_recorded_and_its_pods_are_kept_if_asked(cluster, journal, site, start):
    stored = start(max_deliveries=1, keep_failed_pods=True, queues="default:1").schedule(
        cluster.job("hog", jobs.hog)
    )

    assert "OOMKilled" in failure_of(cluster, stored)
    cluster.client.schedule(cluster.job("next"))  # a kept pod takes no slot
    journal.wait_for("end", "next")
    soon(lambda: len(site.admin.pods()) == 2)
    assert attempts(journal, "hog") == [1, 2]
    assert all(stored.id in name for name in site.admin.pods())


@pytest.mark.parametrize(
    ("how", "reason"), [("evict", "EvictionByEvictionAPI"), ("delete", "was deleted")]
)
def test_a_pod_that_is_taken_away_costs_a_delivery(cluster, journal, site, start, sql, how, reason):
    stored = cluster.hold(start(), "job", obedient=True)
    name = site.wait_for_pod()
    if how == "evict":
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        site.admin.call("POST", f"pods/{name}/eviction", eviction)
    else:
        site.admin.delete_pod(name)

    journal.wait_for("told to stop")
    journal.wait_for("start", count=2)

    assert reason in cluster.client.get(stored.id).error
    assert sql.exec_driver_sql("SELECT crashes, failures FROM scheduled_jobs").all() == [(1, 0)]


def test_a_force_deleted_pod_that_goes_on_is_fenced(cluster, journal, site, start, host):
    stored = start(kill_grace=NEVER).schedule(cluster.job("job", jobs.ship, gate="job"))
    journal.wait_for("start")
    site.admin.delete_pod(site.wait_for_pod(), grace=0)
    soon(lambda: cluster.client.get(stored.id).error)
    journal.open_gate("job")
    cluster.drain()

    assert journal.wait_for("refused").error == "CaptureLost"
    with host.connect() as connection:
        assert connection.exec_driver_sql("SELECT * FROM effects").all() == [(2,)]


def test_a_cancelled_job_loses_its_pod(cluster, journal, site, start, command):
    engine = start()
    running = engine.schedule(cluster.job("running", jobs.hang))
    journal.wait_for("start")
    soon(lambda: f"{running.id}-1 is Running" in command("jobs", "show", running.id))
    assert not cluster.client.cancel(running.id)
    site.wait_for_no_pods()
    engine.stop(graceful=True)

    site.spec["schedulingGates"] = [{"name": "test"}]
    starting = start().schedule(cluster.job("starting"))
    site.wait_for_pod()
    assert cluster.client.cancel(starting.id)

    site.wait_for_no_pods()
    assert (journal.counts("start"), cluster.client.list_jobs()) == ({"running": 1}, [])


def test_a_job_may_work_on_after_it_has_completed(cluster, journal, site, start):
    """It works for longer than a pod with no job is left. Nothing signals that it was not."""
    start(kill_grace=0).schedule(cluster.job("job", jobs.ship_and_go_on, seconds=22))
    journal.wait_for("start")
    site.wait_for_no_pods()

    assert (journal.counts("end"), journal.counts("told")) == ({"job": 1}, {})


def test_a_sidecar_does_not_keep_a_pod(cluster, journal, site, start):
    site.spec["containers"].append({"name": "sidecar", "image": IMAGE, "imagePullPolicy": "Never"})
    start().schedule(cluster.job("job"))
    journal.wait_for("end")
    site.wait_for_no_pods()


def test_others_pods_are_never_touched(cluster, journal, site, start, tmp_path):
    site.spec["schedulingGates"] = [{"name": "test"}]
    neighbour = cluster.start(f"sqlite:///{tmp_path}/other.db", **site.options())
    neighbour.schedule(cluster.job("theirs"))
    theirs = site.wait_for_pod()
    neighbour.kill()
    del site.spec["schedulingGates"]
    cluster.hold(start(), "ours")
    [ours] = (pod for name, pod in site.admin.pods().items() if name != theirs)
    metadata = {name: ours["metadata"][name] for name in ("labels", "annotations")}
    spec = site.spec | {"schedulingGates": [{"name": "test"}]}
    site.admin.create({"kind": "Pod", "metadata": metadata | {"name": "copy"}, "spec": spec})
    journal.open_gate("ours")

    soon(lambda: site.admin.pods().keys() == {theirs, "copy"})
    assert len(site.proxy.seen("DELETE")) == 1


@pytest.mark.smoke
def test_the_shipped_deployment_runs_jobs_as_its_service_account(cluster, journal, site, tmp_path):
    [deployment] = shipped("engines.yaml")
    config = {"kind": "ConfigMap", "metadata": {"name": "mistral-sched"}}
    config["data"] = {"pod-template.yaml": yaml.safe_dump(site.template)}
    deployment["spec"]["replicas"] = 1
    spec = deployment["spec"]["template"]["spec"]
    use_this_machine(spec, tmp_path)
    [allowed] = (each for each in spec["containers"][0]["env"] if "ALLOWED" in each["name"])
    allowed["value"] = "tests"
    # The cluster has no Service network.
    spec["containers"][0]["env"] += [
        {"name": "KUBERNETES_SERVICE_HOST", "value": "127.0.0.1"},
        {"name": "KUBERNETES_SERVICE_PORT", "value": "6443"},
    ]
    site.admin.create(config)
    site.admin.create(deployment)
    try:
        cluster.client.schedule(replace(cluster.job("job"), queue="pods"))
        soon(lambda: journal.events("end"))
        path = "deployments/mistral-sched"
        soon(lambda: site.admin.call("GET", path, version="apps/v1")["status"].get("readyReplicas"))
        soon(lambda: len(site.admin.pods()) == 1)
    finally:
        for kind in ("deployments", "replicasets"):
            site.admin.call("DELETE", kind, version="apps/v1")


def test_a_workflow_has_a_pod_for_each_stretch_of_running(cluster, site, start):
    see_through_each_wait(start(), cluster.client, 4 * PATIENCE)
    site.wait_for_no_pods()
