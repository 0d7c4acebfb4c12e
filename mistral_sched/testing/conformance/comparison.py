"""The store gives SQLite's answers, call for call, in a seeded random history."""

import collections
import random

from mistral_sched.config.settings import load_settings
from mistral_sched.records import (
    FAILED,
    Call,
    Edit,
    Finished,
    Job,
    Node,
    PausedQueue,
    Secret,
    State,
    Timer,
)
from mistral_sched.stores import open_store
from mistral_sched.stores.base import Changes, Low, Overdue, Unowned, Urgent
from mistral_sched.stores.queries import Filter, Lookup
from mistral_sched.testing.manual import ManualClock

QUEUES = ("default", "mail")
KEYS = ("a", "a/b", "é %")
LIMITS = ("acme", "acme/é")
FUNCTIONS = ("app.one", "app.two")


class History:
    def __init__(self, urls, seed):
        self.clock, self.random = ManualClock(1_800_000_000.0), random.Random(seed)
        self.stores = [open_store(url, load_settings(), self.clock) for url in urls]
        self.engines, self.ids, self.captured = [], [], []
        self.answered = set()
        self.register()

    def both(self, name, call):
        expected, answer = map(call, self.stores)
        assert answer == expected, name
        if expected:
            self.answered.add(name)
        return expected

    def pick(self, *choices):
        return self.random.choice(choices)

    def some(self, population):
        return self.random.sample(population[-15:], min(len(population), 8))

    def owner(self):
        return self.pick(*self.engines[-2:]).id

    def new_job(self):
        self.ids.append(f"job-{len(self.ids):04}")
        arguments = '{"text":"%s"}' % ("x" * self.pick(1, 1000))
        call = Call(self.pick(*FUNCTIONS), None, arguments, None, self.pick(None, Secret("{}")))
        run_at = self.clock.now + self.random.uniform(-5, 15)
        job = Job(self.ids[-1], run_at, *call, self.pick(None, *KEYS), queue=self.pick(*QUEUES))
        job.priority, job.limit_name = self.pick(0, 0, 7, -100), self.pick(None, None, *LIMITS)
        states = [State.READY] * 3
        if job.key:
            job.serial = True
            states += [State.HELD_NEW, State.HELD_KEY]
        if job.limit_name:
            states += [State.HELD_UNTIL_DUE, State.HELD_LIMIT]
        job.state = self.pick(*states)
        if job.state is State.READY:
            job.owner = self.pick(None, self.owner())
        return job

    def register(self):
        self.engines.append(node := Node(f"engine-{len(self.engines):03}", "host", queues=QUEUES))
        self.both("register", lambda store: store.register(node))

    def lose_engine(self):
        self.pick(self.leave, self.evict, self.stop)(self.pick(*self.engines[-2:]))
        self.register()
        self.register()

    def leave(self, node):
        self.both("remove_node", lambda store: store.remove_node(node.id))

    def evict(self, node):
        """First as it was before its last heartbeat, which must fail."""
        self.heartbeat(node)
        self.both("evict", lambda store: store.remove_node(node.id, node.heartbeat_at))
        self.both("evict", lambda store: store.remove_node(node.id, self.clock.now))

    def stop(self, node):
        self.heartbeat(node._replace(stopping=True, report="{}"))
        self.both("nodes", lambda store: sorted(store.nodes()))

    def heartbeat(self, node=None):
        node = node or self.engines[-1]
        for store in self.stores:  # a roster may show things as they were before its own beat
            store.heartbeat(node, 3)
        self.both("heartbeat", lambda store: _comparable(store.heartbeat(node, 3)))

    def insert(self):
        jobs = [self.new_job() for _ in range(self.pick(1, 3))]
        self.both("insert", lambda store: store.insert(jobs))

    def capture(self):
        owner, ids, anyone = self.owner(), self.some(self.ids), self.pick(True, False)
        self.captured += self.both(
            "capture", lambda store: _by_id(store.capture(owner, ids, 1, from_anyone=anyone))
        )

    def finish(self):
        """Many of these captures have been lost by now."""
        jobs = list({job.id: job for job in self.some(self.captured)}.values())
        self.both("renew", lambda store: store.renew(jobs[:3]))
        edits = [self.outcome(job) for job in jobs[:4]]
        self.both("change", lambda store: store.change(edits))

    def outcome(self, job):
        now = self.clock.now
        func_name = job.func_name
        record = Finished(job.id, "done", now, now + 9, func_name, job.queue, 1, "n", key=job.key)
        failed = {"captured_at": None, "owner": None, "failed_at": now, "error": "no good"}
        return self.pick(
            Edit(job, None),
            Edit(job, None, record),
            Edit(job, {"progress": "1"}),
            Edit(job, {"captured_at": None, "run_at": now + self.random.uniform(0, 4)}),
            Edit(job, failed | {"state": State.FAILED}),
            Edit(job, failed | {"state": State.UNLOADABLE, "tried_by": job.owner}),
        )

    def take(self):
        owner, queue, now, limit = (
            self.owner(),
            self.pick(*QUEUES),
            self.clock.now,
            self.pick(2, 50),
        )
        which = self.pick(Unowned(self.pick(-1e18, now), now + 5), Urgent(), Low())
        self.both("take", lambda store: sorted(store.take(owner, queue, which, limit)))
        after = Timer(self.pick(-1e18, now), "")
        self.both("timers", lambda store: store.timers(owner, queue, after, now + 5, limit))

    def steal(self):
        heir, everything = self.engines[-1].id, Unowned(0, 1e18)
        # A store is free to disown the jobs of the dead as it steals.
        self.both("take", lambda s: [sorted(s.take(heir, q, everything, 1000)) for q in QUEUES])
        owner, queue = self.owner(), self.pick(*QUEUES)
        self.both("steal", lambda store: sorted(store.take(owner, queue, Overdue(3, 6), 1000)))

    def edit(self):
        ids, owner = self.some(self.ids), self.owner()
        jobs = self.both("get", lambda store: _by_id(store.get(ids, whole=True)))
        self.both("give_up", lambda store: store.give_up(owner, ids[:3]))
        edits = [self.users_edit(job) for job in jobs[:3]]
        self.both("change", lambda store: store.change(edits, wait=True))
        self.both("purge", lambda store: store.purge(1000))

    def users_edit(self, job):
        if job.running:
            return Edit(job, {"cancelled": True})
        if job.state in FAILED:
            return Edit(job, {"state": State.READY, "failed_at": None, "error": None})
        moved = {"run_at": self.clock.now + self.random.uniform(0, 4), "token": job.token + 1}
        return Edit(job, self.pick(None, moved, moved))

    def decide(self):
        """Release the first held jobs of each key or limit, and pause or resume a queue."""
        by, names, state = self.pick(
            ("key", KEYS, State.HELD_NEW),
            ("key", KEYS, State.HELD_KEY),
            ("limit_name", LIMITS, State.HELD_LIMIT),
        )
        where = Filter((state,), QUEUES if by == "limit_name" else ())
        pause = PausedQueue("other", f"pause-{len(self.ids)}")

        def release(store):
            seen = []

            def plan(view):
                first = _by_id(view.first(by, names, where, 1))
                paused = view.read(PausedQueue, [pause.name])
                seen[:] = [job.id for job in first], +view.slots(LIMITS), paused
                edits = [Edit(job, {"state": State.READY}) for job in first]
                return Changes(edits, put=[] if paused else [pause], delete=paused)

            store.decide(names, plan)
            return seen

        self.both("decide", release)
        self.both("read", lambda store: store.read(PausedQueue))

    def ask(self):
        now = self.clock.now
        fields = {
            "states": self.pick(FAILED, (State.READY,), (State.HELD_KEY, State.HELD_LIMIT)),
            "queues": (self.pick(*QUEUES),),
            "key": self.pick(*KEYS),
            "limit_name": self.pick(*LIMITS),
            "func_name": self.pick(*FUNCTIONS),
            "owner": self.owner(),
            "running": self.pick(True, False),
            "has_key": self.pick(True, False),
            "due_by": now,
            "due_after": now,
            "text": self.pick("XX", "no good", "é"),
        }
        where = Filter(**dict(self.random.sample(sorted(fields.items()), self.pick(0, 1, 2))))
        how = {"order": self.pick("run_at", "id"), "reverse": self.pick(True, False)}
        self.both("find", lambda store: store.find(where, 3, whole=True, **how).jobs)
        self.both("exists", lambda store: store.exists(where))
        self.both("count", lambda store: _tallies(store.count(where)))
        lookup = Lookup(key=self.pick(None, *KEYS), func_name=self.pick(None, *FUNCTIONS))
        self.both("history", lambda store: store.history(lookup, 3))

    def step(self):
        self.clock.sleep(self.random.uniform(0.01, 0.5))
        usual = (self.insert, self.capture, self.finish, self.take, self.edit)
        rare = (self.decide, self.decide, self.lose_engine, self.heartbeat, self.steal)
        self.pick(*usual * 3, self.insert, *rare)()
        if self.pick(True, False):
            self.ask()


def _by_id(jobs):
    return sorted(jobs, key=lambda job: job.id)


def _comparable(roster):
    """A roster may leave out reports, and may tell of unowned jobs when there are none."""
    nodes = sorted(node._replace(report=None) for node in roster.nodes)
    return roster._replace(search_took=0, nodes=nodes, unowned_jobs=None)


def _tallies(counts):
    due_times = collections.defaultdict(list)
    for tally in counts.tallies:
        due_times[tally.queue, tally.stage] += [tally.first_run_at] * tally.jobs
    return {group: (len(times), min(times)) for group, times in due_times.items()}


def test_the_store_answers_as_sqlite_does(url, tmp_path):
    history = History([f"sqlite:///{tmp_path}/reference.db", url], seed=1)
    try:
        for _ in range(200):
            history.step()
        history.both("find", lambda store: store.find(Filter(), None, whole=True).jobs)
    finally:
        for store in history.stores:
            store.close()
    assert history.answered >= {
        *("take", "timers", "capture", "renew", "change", "give_up", "steal", "evict"),
        *("decide", "read", "find", "count", "history", "purge"),
    }
