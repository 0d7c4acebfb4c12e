"""SQLite, PostgreSQL, MariaDB and etcd give the same answers to the same calls.

Each method of `Store` has a rule with its name, and each of `View` one with `view_` before it.
Where the interface leaves a store a choice, the rule compares only what is promised.
"""

import collections
import contextlib
import itertools
import math
import threading
from typing import get_args

import pytest
import sqlalchemy as sa
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from sqlalchemy.orm import Session

from mistral_sched.config.settings import load_settings
from mistral_sched.records import (
    FAILED,
    UNREAD,
    Call,
    CopyReceipt,
    Edit,
    Finished,
    Job,
    LimitUsage,
    LostNode,
    Node,
    PausedQueue,
    Row,
    Schedule,
    Secret,
    State,
    Step,
    Timer,
)
from mistral_sched.rules.keys import PAST_KEY
from mistral_sched.stores import open_store
from mistral_sched.stores.base import Changes, Low, Overdue, Store, Unowned, Urgent, View
from mistral_sched.stores.queries import Filter, Lookup, Order, Position
from mistral_sched.testing.manual import ManualClock

QUEUES = ("default", "mail", "mail.2")
NAMES = ("a", "A", "a ", "a/b", "é_%")
"""For keys, limits and schedules. A careless collation or prefix would confuse some."""
FUNCTIONS = ("app.one", "app.One", "app.two")
TEXTS = ('"short"', '"\\u00e9 100%"', f'"{"long " * 200}"')
EVERYTHING = Filter(tick=None)
ALL = 1000

flags = st.booleans()
names, queues, functions, texts = map(st.sampled_from, (NAMES, QUEUES, FUNCTIONS, TEXTS))
seconds = st.integers(-24, 24).map(lambda quarters: quarters / 4)
"""From now. They are exact as floats, so that times often tie."""
limits = st.sampled_from((2, 1, 5, ALL))
numbers = st.integers(0, 255)
"""Each picks one of the jobs, or of the nodes, that there have been."""
several = st.lists(numbers, min_size=3, max_size=10, unique=True)


def some(values, most=3):
    return st.lists(values, min_size=1, max_size=most, unique=True).map(tuple)


def maybe(values):
    return st.none() | values


FILTER_FIELDS = {
    "states": some(st.sampled_from(State)) | st.sampled_from((FAILED, PAST_KEY)),
    "queues": some(queues, 2),
    "key": names,
    "limit_name": names,
    "func_name": functions,
    "id_prefix": st.sampled_from(("job-00", "job-0000", "job-0001", "none")),
    "owner": numbers,
    "running": flags,
    "cancelled": flags,
    "serial": flags,
    "replaceable": flags,
    "has_key": flags,
    "has_schedule": flags,
    "tick": st.sampled_from((True, None)),
    "due_by": seconds,
    "due_after": seconds,
    "failed_by": seconds,
    "expired_by": seconds,
    "unexpired_at": seconds,
    "untried_by": some(numbers, 2),
    "text": st.sampled_from(("LONG", "é", "0%", "_", "make().app", "A/B", "no such")),
}
filters = st.lists(st.sampled_from(list(FILTER_FIELDS)), max_size=3, unique=True).flatmap(
    lambda chosen: st.fixed_dictionaries({name: FILTER_FIELDS[name] for name in chosen})
)
new_jobs = st.randoms(use_true_random=True)
"""A job has too many fields for Hypothesis to vary them all within its budget."""


RULES = {}


def rule(**arguments):
    """Unlike Hypothesis's own rules, each of these runs in every example."""

    def register(method):
        RULES[method.__name__] = st.fixed_dictionaries(arguments)
        return method

    return register


class Comparison:
    def __init__(self, hosts, stores, clock, counter, answered):
        self.hosts, self.stores, self.clock, self.counter = hosts, stores, clock, counter
        self.reference = stores["sqlite"]
        self.answered = answered
        """What has had an answer that was not empty."""
        self.ids, self.known_nodes, self.seen = [], [], []

    def run(self, data):
        self.fill(data.draw(new_jobs))
        for name in data.draw(st.permutations([*RULES] * 2)):
            self.clock.sleep(0.25)
            getattr(self, name)(**data.draw(RULES[name], label=name))

    def empty_the_stores(self):
        self.clock.sleep(1000)
        for store in self.stores.values():
            store.change([Edit(job, None) for job in store.find(EVERYTHING, None).jobs])
            rows = [row for kind in get_args(Row) for row in store.read(kind)]
            store.decide(["all"], lambda _, rows=rows: Changes(delete=rows))
            store.purge(ALL)
            for node in store.nodes():
                store.remove_node(node.id)

    def same(self, call, *subjects):
        answers = {name: call(store) for name, store in self.stores.items()}
        for name, answer in answers.items():
            assert answer == answers["sqlite"], f"{name} differs from sqlite"
        if answers["sqlite"]:
            self.answered.update(subjects)
        return answers["sqlite"]

    def same_view(self, look, *subjects):
        def call(store):
            seen = []
            store.decide((), lambda view: seen.append(look(view)) or Changes())
            return seen[-1]

        return self.same(call, *subjects)

    # From what was drawn to arguments.

    def at(self, offset):
        return self.clock.now + offset

    def node(self, number):
        return self.known_nodes[number % len(self.known_nodes)]

    def job_ids(self, picks):
        return list(dict.fromkeys(self.ids[number % len(self.ids)] for number in picks))

    def as_seen(self, picks):
        """Jobs as they are now, and a few as they once were."""
        earlier = [self.seen[number % len(self.seen)] for number in picks[:2] if self.seen]
        now = self.reference.get(self.job_ids(picks), whole=True)
        self.seen += now
        return by_id({job.id: job for job in (*now, *earlier)}.values())

    def filter(self, fields):
        fields = dict(fields)
        for name in fields.keys() & {
            "due_by",
            "due_after",
            "failed_by",
            "expired_by",
            "unexpired_at",
        }:
            fields[name] = self.at(fields[name])
        if "owner" in fields:
            fields["owner"] = self.node(fields["owner"]).id
        if "untried_by" in fields:
            fields["untried_by"] = tuple(self.node(number).id for number in fields["untried_by"])
        return Filter(**fields)

    def new_id(self, kind):
        return f"{kind}-{next(self.counter):06}"

    def new_job(self, random):
        def pick(*choices):
            return random.choice(choices)

        context = pick(None, *map(Secret, TEXTS))
        call = Call(pick(*FUNCTIONS), pick(None, "make"), pick(None, *TEXTS), None, context)
        job = Job(self.new_id("job"), self.at(random.randint(-32, 24) / 4), *call)
        job.queue, job.priority = pick(QUEUES[0], *QUEUES), pick(0, 0, 7, 100, -1, -100)
        job.schedule = pick(None, None, *NAMES[:2])
        job.tick = job.schedule is not None and pick(True, False, False)
        states = [State.READY] * 4 + [*FAILED]
        if not job.tick:
            job.key, job.limit_name = pick(None, None, *NAMES), pick(None, None, *NAMES[:3])
            job.serial = job.key is not None and pick(True, False)
            job.options, job.progress = pick(None, '{"keep":1.0}'), pick(None, None, *TEXTS)
            job.cancelled = pick(True, *[False] * 5)
            job.expires_at = pick(None, None, self.at(random.randint(-8, 40) / 4))
            job.scheduled_at, job.errors = pick(None, self.at(-9)), pick(None, None, *TEXTS)
            job.parent, job.has_steps = pick(None, None, "parent"), pick(True, False, False)
        states += [State.HELD_CHILDREN, State.HELD_SIGNAL] * job.has_steps
        states += [State.HELD_NEW] * bool(job.key) + [State.HELD_KEY] * 2 * job.serial
        states += [State.HELD_UNTIL_DUE, State.HELD_LIMIT] * 2 * bool(job.limit_name)
        job.state = pick(*states)
        if job.state in FAILED:
            job.failed_at, job.error, job.failures = self.at(pick(0, -1, -3)), pick(*TEXTS), 1
        if job.state is State.UNLOADABLE:
            job.tried_by = " ".join(node.id for node in random.sample(self.known_nodes, pick(1, 2)))
        if job.state is State.READY:
            job.owner = pick(None, *(node.id for node in self.known_nodes))
        if job.owner and job.run_at <= self.clock.now and pick(True, False):
            job.captured_at, job.token, job.attempt = self.at(pick(0, -4)), 1, 1
        self.ids.append(job.id)
        return job

    def new_record(self, job, random):
        record = Finished(
            *(job.id, "done", self.at(random.choice((0, -1)))),
            *(self.at(random.choice((0, 2, 60))), job.func_name, job.queue, 1, "host"),
        )
        record = record._replace(arguments=job.arguments, errors=job.errors, scheduled_at=1.5)
        return record._replace(key=job.key, recurring=job.schedule, result=random.choice(TEXTS))

    def new_edit(self, job, random):
        ended = {"captured_at": None, "owner": None}
        failed = ended | {"failed_at": self.clock.now, "error": random.choice(TEXTS)}
        again = ended | {"run_at": self.at(random.choice((-1, 0, 2))), "token": job.token + 1}
        choices = [
            None,
            {"cancelled": True},
            {"progress": random.choice((None, *TEXTS))},
            failed | {"state": State.FAILED, "context": None},
            failed | {"state": State.UNLOADABLE, "tried_by": random.choice(self.known_nodes).id},
            again | {"state": State.READY, "failed_at": None, "error": None},
            again | {"state": State.READY, "queue": random.choice(QUEUES), "priority": 7},
        ]
        changes = random.choice(choices)
        record = self.new_record(job, random) if changes is None else None
        return Edit(job, changes, record, [self.new_job(random)] if random.random() < 0.2 else ())

    def new_row(self, random):
        name, node_id = random.choice(NAMES), random.choice(("one", "two", "three"))
        expires_at, text = self.at(random.choice((0, 2, 60))), random.choice(TEXTS)
        times = random.choice((("0 * * * *", None), (None, 1.5)))
        schedule = Schedule(
            *(name, "id", *times, "UTC", True, "app.one", None, text, None, None),
            *(name, None, "default", 7, False, name),
            paused=random.choice((True, False)),
        )
        return random.choice(
            [
                schedule,
                PausedQueue(random.choice(QUEUES), self.new_id("pause")),
                LimitUsage(node_id, name, 1.5, "[]", "{}", random.choice((None, expires_at))),
                LostNode(node_id, name, "engine", "default", 1.0, 2.0, 3.0, "{}", expires_at),
                CopyReceipt(node_id, self.new_id("job")),
            ]
        )

    def fill(self, random):
        for served in (QUEUES, QUEUES[:1], QUEUES[1:]):
            self.register(served, "engine")
        jobs = [self.new_job(random) for _ in range(40)]
        rows = {(type(row), row[0]): row for row in (self.new_row(random) for _ in range(10))}
        records = [self.new_record(self.new_job(random), random) for _ in range(10)]
        changes = Changes(inserts=jobs, put=[*rows.values(), *records])
        self.same(lambda store: store.decide(["fill"], lambda _: changes))

    def same_jobs(self):
        self.same(lambda store: store.find(EVERYTHING, None, order="id", whole=True).jobs)

    # The rules.

    @rule(random=new_jobs, count=st.integers(1, 3))
    def insert(self, random, count):
        jobs = [self.new_job(random) for _ in range(count)]
        self.same(lambda store: store.insert(jobs), "insert")
        self.same_jobs()

    @rule(random=new_jobs, key=names)
    def insert_if_key_unused(self, random, key):
        job = self.new_job(random).changed({"key": key, "tick": False})
        others = self.reference.find(Filter(key=key), None).jobs
        is_unused = all(other.state in FAILED for other in others)
        for name, store in self.stores.items():
            stored = store.insert([job], if_key_unused=True)
            assert stored == (is_unused and name != "etcd"), name
            if not stored:
                store.insert([job])
        self.same_jobs()

    @rule(owner=numbers, picks=several, ahead=st.sampled_from((0, 1)), from_anyone=flags)
    def capture(self, owner, picks, ahead, from_anyone):
        owner, ids = self.node(owner).id, self.job_ids(picks)
        self.seen += self.same(
            lambda store: by_id(store.capture(owner, ids, ahead, from_anyone=from_anyone)),
            "capture",
        )
        self.same_jobs()

    @rule(picks=several)
    def renew(self, picks):
        running = self.reference.find(EVERYTHING._replace(running=True), 2).jobs
        jobs = {job.id: job for job in (*running, *self.as_seen(picks)) if job.running}
        self.same(lambda store: store.renew([*jobs.values()]), "renew")
        self.same_jobs()

    @rule(picks=several, random=new_jobs, wait=flags)
    def change(self, picks, random, wait):
        edits = [self.new_edit(job, random) for job in self.as_seen(picks)]
        self.same(lambda store: store.change(edits, wait=wait), "change")
        self.same_jobs()

    @rule(owner=numbers, queue=queues, span=st.tuples(maybe(seconds), seconds), limit=limits)
    def take(self, owner, queue, span, limit):
        since = -math.inf if span[0] is None else self.at(min(span))
        self.take_each(owner, queue, Unowned(since, self.at(span[1])), limit)

    @rule(owner=numbers, queue=queues, limit=limits, skip_low=st.booleans())
    def claim(self, owner, queue, limit, skip_low):
        self.take_each(owner, queue, Unowned(-math.inf, self.at(0), skip_low), limit, "claim")

    @rule(owner=numbers, queue=queues, limit=limits, kind=st.sampled_from([Urgent, Low]))
    def take_by_priority(self, owner, queue, limit, kind):
        self.take_each(owner, queue, kind(), limit)

    @rule(owner=numbers, queue=queues, ages=st.tuples(seconds.map(abs), seconds.map(abs)))
    def take_overdue(self, owner, queue, ages):
        self.give_up_for_the_dead()  # a store is free to do so as it takes
        self.take_each(owner, queue, Overdue(*ages), ALL)
        self.give_up_for_the_dead()
        self.same_jobs()

    def take_each(self, number, queue, which, limit, method="take"):
        # A node that is stopping, or gone, would find again the jobs that it has just taken.
        live = [node.id for node in sorted(self.reference.nodes()) if not node.stopping]
        if not live:
            return
        ready = self.reference.find(Filter((State.READY,), (queue,), tick=None), None).jobs
        if len({job.run_at for job in ready}) < len(ready):
            limit = ALL  # of jobs that are due together, any may be first
        owner = live[number % len(live)]
        if method == "claim":
            self.seen += self.same(lambda s: by_id(s.claim(owner, queue, which, limit)), "claim")
        else:
            self.same(lambda store: store.take(owner, queue, which, limit), "take", type(which))
        self.same_jobs()

    def give_up_for_the_dead(self):
        live = {node.id for node in self.reference.nodes()}
        for store, node in itertools.product(self.stores.values(), self.known_nodes):
            if node.id not in live:
                store.give_up(node.id, self.ids)

    @rule(owner=numbers, picks=several)
    def give_up(self, owner, picks):
        owner = self.node(owner).id
        owned = self.reference.find(Filter(owner=owner), 2).jobs
        ids = list({*self.job_ids(picks), *(job.id for job in owned)})
        self.same(lambda store: store.give_up(owner, ids), "give_up")
        self.same_jobs()

    @rule(picks=several, random=new_jobs, locks=some(names))
    def decide(self, picks, random, locks):
        """The plan runs again, with jobs as they are now, if one of its edits is out of date."""
        edits = [self.new_edit(job, random) for job in self.as_seen(picks)]
        inserts, put, delete = [self.new_job(random)], self.new_row(random), self.new_row(random)
        delete = [] if (type(put), put[0]) == (type(delete), delete[0]) else [delete]

        def call(store):
            runs = []

            def plan(view):
                runs.append(view.read(type(put), [put[0]]))
                return Changes(edits if len(runs) == 1 else [], inserts, [put], delete)

            store.decide(locks, plan)
            return runs

        self.same(call, "decide")
        self.same_jobs()
        for row in (put, *delete):
            self.read(type(row), None)

    @rule(limit=limits)
    def purge(self, limit):
        self.same(lambda store: store.purge(limit), "purge")
        self.same(lambda store: store.purge(ALL))  # of those that expire together, any may be first
        for kind in (LimitUsage, LostNode):
            self.read(kind, None)

    @rule(queue=queues, after=maybe(numbers), until=seconds | st.just(math.inf), limit=limits)
    def timers(self, queue, after, until, limit):
        jobs = [] if after is None else self.reference.get(self.job_ids([after]))
        start = jobs[0].timer if jobs else Timer(-math.inf, "")
        for node in self.known_nodes:
            arguments = (node.id, queue, start, self.at(until), limit)
            self.same(lambda store, arguments=arguments: store.timers(*arguments), "timers")

    @rule(picks=several)
    def get(self, picks):
        ids = [*self.job_ids(picks), "no-such-job"]
        whole = self.same(lambda store: by_id(store.get(ids, whole=True)), "get")
        for store in self.stores.values():
            for job, full in zip(by_id(store.get(ids)), whole, strict=True):
                assert brief([job]) == brief([full])
                assert job.call == full.call or job.arguments == UNREAD

    @rule(
        fields=filters,
        limit=limits,
        reverse=flags,
        max_rows=maybe(st.sampled_from((3, 20))),
        whole=flags,
    )
    def find(self, **arguments):
        for order in get_args(Order):
            self.find_in_order(order, **arguments)

    def find_in_order(self, order, fields, limit, reverse, max_rows, whole):
        where, by_name = self.filter(fields), order in ("key", "limit_name")
        if order == "failed_at":
            where = where._replace(states=FAILED)
        elif by_name:
            where = where._replace(states=where.states[:1] or (State.READY,))
        how = {"order": order, "reverse": reverse, "whole": whole}

        def pages(store):
            found = [store.find(where, limit, max_rows=None if by_name else max_rows, **how)]
            while after := found[-1].next:
                most = None if by_name else max_rows
                found.append(store.find(where, limit, after=after, max_rows=most, **how))
            assert all(len(page.jobs) <= limit for page in found)
            jobs = [page.jobs if whole else brief(page.jobs) for page in found]
            if by_name:  # each name once, in an order that is the store's own
                each = [{getattr(job, order) for job in page} for page in jobs]
                # In MySQL's order of keys, a trailing space does not count.
                twins = ("a", "a ") if order == "key" else ()
                return sorted(name for page in each for name in page if name not in twins)
            return (
                [page for page in jobs if page] if max_rows is None else [*itertools.chain(*jobs)]
            )

        self.same(pages, "find", order)

    @rule(fields=st.fixed_dictionaries(FILTER_FIELDS))
    def find_by_each_field(self, fields):
        """The stores agree with `Filter.matches`, too."""
        everything = self.reference.find(EVERYTHING, None, whole=True).jobs
        for name, value in fields.items():
            where = self.filter({name: value})
            found = self.same(lambda store, where=where: brief(store.find(where, None).jobs), name)
            assert found == brief(filter(where.matches, everything)), where

    @rule(fields=filters, offset=seconds, pick=numbers, reverse=flags)
    def find_after_any_place(self, fields, offset, pick, reverse):
        where, after = self.filter(fields), Position(self.at(offset), self.job_ids([pick])[0])
        self.same(lambda store: store.find(where, 3, after=after, reverse=reverse, whole=True))

    @rule()
    def calls(self):
        def read(store, calls):
            jobs = by_id(job for page in calls(store) for job in page)
            whole = {job.id: job for job in store.get([job.id for job in jobs], whole=True)}
            calls = (whole[job.id] if job.arguments == UNREAD else job for job in jobs)
            return [(j.id, j.state, j.queue, j.options, j.call[:4]) for j in calls]

        found = self.same(lambda store: read(store, type(store).calls), "calls")
        assert found == self.same(lambda store: read(store, Store.calls))

    @rule(each=st.lists(filters, min_size=3, max_size=3))
    def exists(self, each):
        for where in map(self.filter, each):
            self.same(lambda store, where=where: store.exists(where), "exists")

    @rule(fields=filters, max_rows=st.sampled_from((1, 4)))
    def count(self, fields, max_rows):
        where = self.filter(fields)
        exact = self.same(lambda store: totals(store.count(where)), "count")
        for name, store in self.stores.items():
            counts = store.count(where, max_rows)
            assert counts.now == self.clock.now
            found = totals(counts)
            for group in exact.keys() | found.keys():
                assert group[1] in counts.capped or found.get(group) == exact.get(group), name

    @rule(
        fields=st.fixed_dictionaries(
            {}, optional={"key": names, "func_name": functions, "recurring": names}
        ),
        limit=limits,
        pick=numbers,
    )
    def history(self, fields, limit, pick):
        lookups = [Lookup(**fields)]
        if records := self.same(lambda store: store.history(Lookup(), ALL), "history"):
            record = records[pick % len(records)]
            lookups.append(Lookup(record.id, **fields))
            lookups.append(Lookup(before=Position(record.finished_at, record.id), **fields))
        for lookup in lookups:
            self.same(lambda store, lookup=lookup: store.history(lookup, limit))

    @rule(picks=several, chosen=some(names, 5), value=maybe(texts), prefix=names)
    def steps(self, picks, chosen, value, prefix):
        edits = []
        for job in self.as_seen(picks):
            steps = [Step(job.id, "signal", name, self.clock.now, value) for name in chosen]
            changes = {"signals": job.signals + 1}
            edits.append(Edit(job, changes, steps=steps, dropped=[step.key for step in steps]))
        self.same(lambda store: store.change(edits))
        for job_id in self.ids[-60:]:  # some have gone, and taken their steps along
            if self.same(lambda store, i=job_id: sorted(store.steps(i)), "steps"):
                assert self.reference.get([job_id])
                self.same(lambda store, i=job_id: sorted(store.steps(i, "signal", prefix)))

    @rule(kind=st.sampled_from(get_args(Row)), keys=maybe(st.lists(names | queues, max_size=4)))
    def read(self, kind, keys):
        self.same(lambda store: by_key(store.read(kind, keys)), "read")

    @rule(served=some(queues), role=st.sampled_from(("engine", "worker")))
    def register(self, served, role):
        node = Node(self.new_id("node"), "hôte", coordinator="store", queues=served, role=role)
        self.known_nodes.append(node)
        for _ in range(2):
            self.same(lambda store: store.register(node) is None, "register")

    @rule(number=numbers, stopping=st.sampled_from((False, False, True)), soon=seconds.map(abs))
    def heartbeat(self, number, stopping, soon):
        node = self.node(number)._replace(stopping=stopping, report=f'{{"done":{number}}}')

        def roster(store):
            store.heartbeat(node, soon)  # a roster may show the nodes as they were before it
            found = store.heartbeat(node, soon)
            nodes = sorted(each._replace(report=None) for each in found.nodes)
            assert found.unowned_jobs or not self.has_unowned_jobs(node, nodes, soon)
            return found._replace(nodes=nodes, unowned_jobs=None, search_took=0)

        self.same(roster, "heartbeat")
        self.nodes()

    def has_unowned_jobs(self, node, nodes, soon):
        where = Filter((State.READY,), node.queues, tick=None, due_by=self.at(soon))
        stopping = {each.id: each.stopping for each in nodes}
        jobs = self.reference.find(where, None).jobs if stopping.get(node.id) is False else []
        return any(j.owner not in stopping or (stopping[j.owner] and not j.running) for j in jobs)

    @rule()
    def nodes(self):
        self.same(lambda store: sorted(store.nodes()), "nodes")

    @rule(number=numbers, error=maybe(st.sampled_from((0, 0.25))))
    def remove_node(self, number, error):
        node_id = self.node(number).id
        beats = {node.id: node.heartbeat_at for node in self.reference.nodes()}
        heartbeat_at = None if error is None else beats.get(node_id, 0) - error
        self.same(lambda store: store.remove_node(node_id, heartbeat_at), "remove_node")
        self.nodes()

    @rule(random=new_jobs, picks=several)
    def after_commit(self, random, picks):
        """A transaction sees its own writes, as everybody does where there are none."""
        job = self.new_job(random)
        edits = [self.new_edit(each, random) for each in self.as_seen(picks) if each.id != job.id]
        where = Filter(key=job.key, queues=(job.queue,), tick=job.tick)

        def call(store):
            committed = threading.Event()
            with self.transaction(store) as tx:
                store.insert([job], tx)
                seen = [brief(store.find(where, None, tx).jobs), store.exists(where, tx)]
                seen += [store.change(edits, tx), by_id(store.get(self.ids, tx, whole=True))]
                if tx is not None:
                    store.after_commit(tx, committed.set)
                assert not committed.is_set()
            assert tx is None or committed.wait(60)
            return seen

        self.same(call, "after_commit")
        self.same_jobs()

    @contextlib.contextmanager
    def transaction(self, store):
        if not store.joins_transactions:
            yield None
            return
        with Session(self.hosts[store]) as session, session.begin():
            yield session

    @rule()
    def is_conflict(self):
        self.same(lambda store: not store.is_conflict(ValueError("deadlock")), "is_conflict")

    @rule(writable=flags)
    def check(self, writable):
        self.same(lambda store: store.check(writable=writable)[:2] == store.check()[:2], "check")
        self.same_jobs()

    @rule()
    def close(self):
        self.same(lambda store: store.close() is None, "close")
        self.nodes()

    @rule(picks=several)
    def view_get(self, picks):
        self.same_view(lambda view: brief(by_id(view.get(self.job_ids(picks)))), "view_get")

    @rule(kind=st.sampled_from(get_args(Row)), keys=maybe(st.lists(names | queues, max_size=4)))
    def view_read(self, kind, keys):
        self.same_view(lambda view: by_key(view.read(kind, keys)), "view_read")

    @rule(
        wanted=some(names, 5),
        fields=filters,
        states=FILTER_FIELDS["states"],
        served=some(queues),
        count=st.sampled_from((1, 2, 20)),
    )
    def view_first(self, wanted, fields, states, served, count):
        where = self.filter(fields)
        for by, each in (
            ("key", where._replace(states=states)),
            ("key", Filter(states=states, serial=True)),
            ("limit_name", where._replace(states=states, queues=served)),
        ):
            self.same_view(
                lambda view, by=by, each=each: brief(by_id(view.first(by, wanted, each, count))),
                "view_first",
            )
        self.same_view(
            lambda view: sorted(j.key for j in view.first("key", wanted, Filter(), count))
        )

    @rule(wanted=some(names, 5))
    def view_slots(self, wanted):
        self.same_view(lambda view: view.slots(wanted), "view_slots")


def by_id(jobs):
    return sorted(jobs, key=lambda job: job.id)


def by_key(rows):
    return sorted(rows, key=lambda row: row[0])


def brief(jobs):
    """Without what a job that is not whole may lack."""
    lacking = dict.fromkeys(("error", "errors", "progress", *Call._fields[1:]))
    return [job.changed(lacking) for job in jobs]


def totals(counts):
    times = collections.defaultdict(list)
    for tally in counts.tallies:
        assert tally.jobs
        times[tally.queue, tally.stage] += [tally.first_run_at] * tally.jobs
    return {group: (len(each), min(each)) for group, each in times.items()}


METHODS = {
    *Store.__abstractmethods__,
    "calls",
    *(f"view_{name}" for name in View.__abstractmethods__),
}


def test_no_method_or_field_is_left_out():
    assert METHODS - RULES.keys() == set()
    assert [*FILTER_FIELDS] == [*Filter._fields]


@pytest.mark.slow
@pytest.mark.smoke
def test_the_stores_agree(new_lasting_url, shared_server):
    clock, counter, answered = ManualClock(1_800_000_000.0), itertools.count(), set()
    with contextlib.ExitStack() as stack:
        urls = {name: new_lasting_url(name) for name in ("sqlite", "postgresql", "mysql")}
        urls["etcd"] = stack.enter_context(shared_server("etcd").database())
        stores = {name: open_store(url, load_settings(), clock) for name, url in urls.items()}
        hosts = {}
        for name, store in stores.items():
            stack.callback(store.close)
            if store.joins_transactions:
                hosts[store] = sa.create_engine(urls[name])
                stack.callback(hosts[store].dispose)

        @settings(
            max_examples=settings.default.max_examples // 10,
            phases=[Phase.generate],  # shrinking would take many minutes on four servers
            suppress_health_check=list(HealthCheck),
        )
        @given(st.data())
        def compare(data):
            comparison = Comparison(hosts, stores, clock, counter, answered)
            try:
                comparison.run(data)
            finally:
                comparison.empty_the_stores()

        compare()
    wanted = {*METHODS, *Filter._fields, *get_args(Order), Unowned, Urgent, Low, Overdue}
    assert wanted - answered == set()
