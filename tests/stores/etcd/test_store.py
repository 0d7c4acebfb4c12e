"""What is particular to etcd: its limits, its history, its members and its accounts."""

import contextlib
import logging
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trustme

from mistral_sched import (
    ConfigError,
    InvalidJob,
    SchedulerJob,
    SchemaError,
    StoreUnavailable,
    create_scheduler,
)
from mistral_sched.records import Claimant
from mistral_sched.stores.etcd import address, ops
from mistral_sched.stores.etcd.client import Client
from mistral_sched.stores.etcd.snapshot import Snapshot
from mistral_sched.stores.lines import Hint
from tests.support.engines import NEVER, NO_RESCUE, Cluster
from tests.support.etcd import Etcd, EtcdCluster, EtcdProxy
from tests.support.manual import ManualClock, ManualEngine, manual_client
from tests.support.servers import started
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("etcd")

ONLY_HINTS = NO_RESCUE | {"heartbeat_interval": NEVER / 2}


def nothing(**_):
    pass


def job(run_after=NEVER, size=0, **controls):
    return SchedulerJob(run_after, None, nothing, {"text": "x" * size}, **controls)


def keys_of(url):
    where = address.parse(url)
    reply = Client(where, 30).read([ops.scan(ops.Span.under(f"{where.prefix}/:"))])
    return {item.key.partition(":")[2]: item for item in ops.items(reply.parts[0])}


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("etcd3://", "write it as"),
        ("etcd3+grpc://me:s3cret@host", "write it as"),
        ("etcd3://me:s3cret@host:0", "each endpoint"),
        ("etcd3://me:s3cret@host,,other", "each endpoint"),
        ("etcd3://me:s3cret", "each endpoint"),
        ("etcd3://me:s3cret@host/a:b", "the prefix"),
        ("etcd3://host?s3cret=1", "its options are"),
        ("etcd3://host?ca_cert=ca.pem", r"needs etcd3\+https"),
        ("etcd3+https://host?ca_cert=no-such-file", "not a file"),
        (f"etcd3+https://host?cert_key={__file__}", "both cert_cert and cert_key"),
        ("etcd3://host?max_txn_ops=12", "128 or more"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(text, remedy):
    with pytest.raises(ConfigError, match=remedy) as raised:
        address.parse(text)
    assert "s3cret" not in str(raised.value)


def test_a_url_is_read_in_full():
    where = address.parse("etcd3+https://me:p%40ss@a,b.example:1,[::1]:2/x/y/?max_txn_ops=256")
    assert where.endpoints == (("a", 2379), ("b.example", 1), ("::1", 2))
    assert (where.prefix, where.password, where.max_txn_ops) == ("/x/y", "p@ss", 256)
    assert "p@ss" not in f"{where} {where!r}"


def test_what_needs_sql_is_refused(url):
    with pytest.raises(ConfigError, match="use scheduler_type = default"):
        create_scheduler(url, scheduler_type="legacy")
    with pytest.raises(ConfigError, match="cannot join a transaction"):
        create_scheduler(url, session_provider=lambda: None)
    client = create_scheduler(url)
    stored = client.schedule(job())
    for use, argument in [(client.schedule, job()), (client.cancel, stored.id)]:
        with pytest.raises(InvalidJob, match="cannot join a transaction"):
            use(argument, session=object())
    assert [found.id for found in client.list_jobs()] == [stored.id]


def test_a_batch_is_whole_up_to_the_limit_and_refused_beyond_it(url):
    client = create_scheduler(url)
    with pytest.raises(InvalidJob, match="at most 2048 such jobs"):
        client.schedule_many([job()] * 2049)
    with pytest.raises(InvalidJob, match="schedule fewer at once"):
        client.schedule_many([job(size=800_000)] * 2)
    with pytest.raises(InvalidJob, match=r"max_request_bytes.*pass a reference"):
        client.schedule(job(size=1_600_000))
    assert not client.has_scheduled_jobs()

    client.schedule_many([job()] * 2048)
    assert [tally.jobs for tally in client.store.census(1).tallies] == [2048]


def test_limits_above_the_servers_are_explained(url):
    client = create_scheduler(f"{url}?max_request_bytes=9000000&max_txn_ops=1000")
    for jobs in ([job(size=1_600_000)], [job(size=3_000_000)], [job()] * 100):
        with pytest.raises(InvalidJob, match="must not exceed the server's"):
            client.schedule_many(jobs)


def test_a_long_call_is_written_once_and_nothing_is_left_behind(url):
    clock = ManualClock()
    engine = ManualEngine(url, clock)
    stored = engine.scheduler.schedule(job(1, size=1_560_000, key="k", serial=True, priority=1))
    written = keys_of(url)[f"call/{stored.id}"]
    clock.sleep(6)
    engine.find_work()
    engine.find_work()
    clock.sleep(6)
    engine.stay_alive()
    assert engine.scheduler.get(stored.id).state == "running"
    assert keys_of(url)[f"call/{stored.id}"] == written

    assert engine.turn()
    engine.stop()
    assert {key.partition("/")[0] for key in keys_of(url)} == {"version", "hint", "lock"}


def test_keys_settle_when_one_transaction_is_not_enough(url):
    client = create_scheduler(url)
    client.schedule_many([job(key="crowded")] * 70)
    keys = [f"key {n}" for n in range(60)]
    first = client.schedule_many(job(key=key) for key in keys)

    again = client.schedule_many(job(key=key, if_waiting="skip") for key in keys)
    last = client.schedule(job(key="crowded", if_waiting="replace"))

    assert [stored.id for stored in again] == [stored.id for stored in first]
    assert {j.id for j in client.list_jobs(limit=200)} == {j.id for j in (*first, last)}


def test_engines_that_race_to_adopt_each_get_their_fill(url):
    clock = ManualClock()
    manual_client(url, clock).schedule_many([job(0)] * 120)
    engines = [ManualEngine(url, clock) for _ in range(4)]

    def adopt(engine):
        return engine.scheduler.store.adopt(Claimant(engine.engine.node_id), 0, clock.now, 30)

    with ThreadPoolExecutor(4) as threads:
        shares = list(threads.map(adopt, engines))
    assert [len(share) for share in shares] == [30] * 4
    assert len({timer.id for share in shares for timer in share}) == 120


def test_an_engine_reads_no_job_that_is_far_off(url, monkeypatch):
    engine = ManualEngine(url, ManualClock())
    engine.scheduler.schedule_many([job()] * 300)
    manual_client(url, engine.clock).schedule_many([job(key="k")] * 300)
    read, items = [], ops.items
    monkeypatch.setattr(ops, "items", lambda reply: read.extend(items(reply)) or items(reply))

    engine.turn()
    assert engine.scheduler.has_scheduled_jobs(key=None)

    assert {item.key.partition(":")[2].partition("/")[0] for item in read} == {"node"}


def test_a_prefix_within_another_is_a_store_of_its_own(url):
    outer, inner = create_scheduler(url), create_scheduler(f"{url}/job")
    inner.schedule(job())
    assert (outer.list_jobs(), outer.store.archive.dump("", 10)) == ([], [])


def test_a_corrupt_record_is_passed_over_and_an_unknown_layout_refused(url, caplog):
    clock, where = ManualClock(), address.parse(url)
    bad, good = manual_client(url, clock).schedule_many([job(0), job(0)])
    Client(where, 30).write([ops.put(f"{where.prefix}/:job/{bad.id}", "[")])
    engine = ManualEngine(url, clock, batch_size=1)
    assert engine.turn()
    assert engine.scheduler.get(good.id) is None
    assert "is corrupt" in caplog.text

    Client(where, 30).write([ops.put(f"{where.prefix}/:version", "0099")])
    with pytest.raises(SchemaError, match="upgrade the mistral-sched package"):
        create_scheduler(url).start()


def test_a_wrong_clock_is_reported(url, monkeypatch, caplog):
    create_scheduler(url).list_jobs()
    assert "run NTP" not in caplog.text
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 300)
    create_scheduler(url).list_jobs()
    assert "run NTP" in caplog.text


def test_a_write_whose_reply_is_lost_is_not_sent_again(url):
    with EtcdProxy(url) as proxy:
        client = create_scheduler(proxy.url)
        proxy.drop_next_reply(b"request_range")
        assert client.list_jobs() == []

        proxy.drop_next_reply(b"request_put")
        with pytest.raises(StoreUnavailable):
            client.schedule(job())
        assert len(client.list_jobs()) == 1


def test_a_read_that_a_compaction_overtakes_starts_again(etcd, monkeypatch):
    client = create_scheduler(etcd.url)
    stored, records, overtaken = client.schedule(job()), Snapshot.records, []

    def compact_first(snapshot, ids):
        if not overtaken:
            client.store.announce(Hint.JOBS)
            etcd.compact()
        overtaken.append(True)
        return records(snapshot, ids)

    monkeypatch.setattr(Snapshot, "records", compact_first)
    assert [found.id for found in client.list_jobs()] == [stored.id]
    assert len(overtaken) == 2


def test_watches_wake_an_engine_even_after_a_compaction_and_a_restart(etcd):
    client = create_scheduler(etcd.url)
    with create_scheduler(etcd.url, **ONLY_HINTS):
        for upset in (lambda: None, etcd.compact, etcd.restart):
            upset()
            for _ in range(2):  # the first may be found by the look that a new watch causes
                client.wait(client.schedule(job(0)).id, 60)


def test_a_full_store_says_what_to_do():
    with started(Etcd(settings={"quota-backend-bytes": 1_000_000})) as etcd:
        client = create_scheduler(etcd.url)
        with pytest.raises(StoreUnavailable, match=r"quota.*etcdctl compact"):
            wait_until(lambda: not client.schedule(job(size=400_000)))


def test_jobs_survive_the_death_of_the_leader(tmp_path):
    with started(EtcdCluster()) as etcd:
        leader = etcd.leader()
        members = sorted(etcd.members, key=lambda member: member is not leader)
        url = "etcd3://" + ",".join(f"127.0.0.1:{member.port}" for member in members)
        with Cluster(url, tmp_path) as cluster:
            engine = cluster.start(**ONLY_HINTS)
            cluster.hold(engine, "running")
            engine.schedule_many(cluster.job(f"job-{n}", run_after=n / 10) for n in range(20))

            leader.kill()
            etcd.leader()
            cluster.journal.open_gate("running")
            wait_until(lambda: succeeds(cluster.client.schedule, cluster.job("after")), 60)
            wait_until(lambda: cluster.journal.counts("end").get("after"), 60)
            cluster.drain()

            starts = cluster.journal.counts("start")
            del starts["after"]  # a try that raised may have stored it too
            assert starts == {"running": 1} | {f"job-{n}": 1 for n in range(20)}


def succeeds(call, *args):
    with contextlib.suppress(StoreUnavailable):
        return call(*args)
    return False


def test_accounts(etcd, caplog):
    caplog.set_level(logging.DEBUG)
    allowed = {
        "permType": "READWRITE",
        "key": ops.encode("/ours/"),
        "range_end": ops.encode("/ours0"),
    }
    for name in ("root", "me"):
        etcd.post("auth/user/add", name=name, password="s3/cr@t")
        etcd.post("auth/role/add", name=name)
        etcd.post("auth/user/grant", user=name, role=name)
    etcd.post("auth/role/grant", name="me", perm=allowed)
    etcd.post("auth/enable")
    host = f"127.0.0.1:{etcd.port}"

    url = f"etcd3://me:s3%2Fcr%40t@{host}/ours"
    client = create_scheduler(url)
    with create_scheduler(url, **ONLY_HINTS):
        for _ in range(2):
            client.store._client._token = "expired.1"
            client.wait(client.schedule(job(0)).id, 60)

    for wrong in (f"{host}/ours", f"me:s3@{host}/ours", f"me:s3%2Fcr%40t@{host}/theirs"):
        with pytest.raises(ConfigError, match="check the user and password") as raised:
            create_scheduler(f"etcd3://{wrong}").start()
        assert "s3" not in str(raised.value)
    assert "s3/cr@t" not in caplog.text


@pytest.fixture
def certificates():
    """In a directory that the server's account can read."""
    directory, authority = Path(tempfile.mkdtemp()), trustme.CA()
    directory.chmod(0o755)
    leaf = authority.issue_cert("127.0.0.1")
    blobs = (authority.cert_pem, leaf.cert_chain_pems[0], leaf.private_key_pem)
    paths = [directory / name for name in ("ca.pem", "cert.pem", "key.pem")]
    for blob, path in zip(blobs, paths, strict=True):
        blob.write_to_path(path)
    yield paths
    shutil.rmtree(directory)


def test_tls_checks_both_ends(certificates):
    ca, cert, key = certificates
    tls = {"trusted-ca-file": ca, "cert-file": cert, "key-file": key, "client-cert-auth": "true"}
    with started(Etcd(settings=tls)) as etcd:
        base, ours = etcd.url.replace("://", "+https://"), f"cert_cert={cert}&cert_key={key}"
        url = f"{base}?ca_cert={ca}&{ours}"
        client = create_scheduler(url)
        with create_scheduler(url, **ONLY_HINTS):
            for _ in range(2):
                client.wait(client.schedule(job(0)).id, 60)

        with pytest.raises(StoreUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
            create_scheduler(f"{base}?{ours}").start()
        with pytest.raises(StoreUnavailable):
            create_scheduler(f"{base}?ca_cert={ca}").start()
