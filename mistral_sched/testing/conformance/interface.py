"""The store gives SQLite's answers, call for call, in a seeded random history."""

import collections
import random

from mistral_sched.config.settings import load_settings
from mistral_sched.controls import Controls
from mistral_sched.records import Call, Claimant, Failure, NewJob, Node, Secret, Timer
from mistral_sched.stores import open_store
from mistral_sched.stores.survey import Search
from mistral_sched.testing.manual import ManualClock

QUEUES = ("default", "mail")
KEYS = ("a", "a/b", "é %")
FUNCTIONS = ("app.one", "app.two")


class History:
    def __init__(self, urls, seed):
        self.clock, self.random = ManualClock(1_800_000_000.0), random.Random(seed)
        self.stores = [open_store(url, load_settings(), self.clock) for url in urls]
        self.engines, self.ids, self.captures = [], [], []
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

    def me(self):
        return Claimant(self.pick(*self.engines[-2:]).id, self.pick(*QUEUES))

    def new_job(self, controls):
        self.ids.append(f"job-{len(self.ids):04}")
        arguments = '{"text":"%s"}' % ("x" * self.pick(1, 1000))
        call = Call(self.pick(*FUNCTIONS), None, arguments, None, self.pick(None, Secret("{}")))
        run_at = self.clock.now + self.random.uniform(-5, 15)
        return NewJob(self.ids[-1], run_at, controls.key, call, controls=controls)

    def register(self):
        self.engines.append(node := Node(f"engine-{len(self.engines):03}", "host", queues=QUEUES))
        self.both("register", lambda store: store.registry.register(node))

    def lose_engine(self):
        node = self.pick(*self.engines[-2:])
        self.pick(self.unregister, self.evict, self.stop)(node)
        self.register()
        self.register()

    def unregister(self, node):
        self.both("unregister", lambda store: store.registry.unregister(node.id))

    def evict(self, node):
        """First as it was before its last heartbeat, which must fail."""
        self.heartbeat(node)
        for seen in (node, node._replace(heartbeat_at=self.clock.now)):
            self.both("evict", lambda store: store.registry.evict(seen))  # noqa: B023

    def stop(self, node):
        self.heartbeat(node._replace(stopping=True, report="{}"))
        self.both("nodes", lambda store: store.registry.nodes())

    def heartbeat(self, node=None):
        node = node or self.engines[-1]
        for store in self.stores:  # a roster may show things as they were before its own beat
            store.registry.heartbeat(node, 3)
        self.both("heartbeat", lambda store: _without_reports(store.registry.heartbeat(node, 3)))

    def insert(self):
        jobs = []
        for _ in range(self.pick(1, 3)):
            me, priority = self.me(), self.pick(0, 0, 7, 100)
            controls = Controls(priority=priority, queue=me.queue, key=self.pick(None, *KEYS))
            jobs.append(job := self.new_job(controls))
            job.owner = self.pick(None, me.owner)
        self.both("insert", lambda store: store.insert(jobs))

    def settle(self):
        how = [(self.pick("add", "add", "skip", "replace"), self.pick(*KEYS)) for _ in range(2)]
        jobs = [
            self.new_job(Controls(None, w, w == "add" or self.pick(True, False), key=k))
            for w, k in how
        ]
        if self.pick(True, True, False):
            self.both("settle", lambda store: {*store.keys.settle(KEYS, jobs).skipped})
        else:
            self.both("insert", lambda store: store.insert(jobs))

    def capture(self):
        owner, ids, name = self.me().owner, self.some(self.ids), self.pick("capture", "claim")
        self.captures += self.both(name, lambda s: sorted(getattr(s, name)(owner, ids, 1)))

    def finish(self):
        held = list({capture.id: capture for capture in self.some(self.captures)}.values())
        self.both("still_held", lambda store: store.still_held(held))
        self.both("renew", lambda store: store.renew(held[:3]))
        self.both("complete", lambda store: store.complete(held[:1]))
        started, retry_at = self.pick(True, False), self.pick(None, None, self.clock.now + 2)
        self.both("release", lambda store: store.release(held[1:2], started=started))
        for capture in held[2:4]:
            failure = Failure("no good", started, self.pick(True, False), retry_at)
            self.both("fail", lambda store: store.fail(capture, failure))  # noqa: B023

    def take(self):
        me, now, limit, skip = self.me(), self.clock.now, self.pick(2, 50), self.me().owner
        name, arguments = self.pick(
            ("adopt", (self.pick(-1e18, now), now + 5, limit)),
            ("adopt_urgent", (limit,)),
            ("revive", ([skip], 50)),
            ("read_ahead", (Timer(self.pick(-1e18, now), ""), now + 5, limit)),
        )
        self.both(name, lambda store: getattr(store, name)(me, *arguments))

    def steal(self):
        for queue in QUEUES:  # a store is free to disown the jobs of the dead as it steals
            heir = Claimant(self.engines[-1].id, queue)
            self.both("adopt", lambda store: store.adopt(heir, 0, 1e18, 1000))  # noqa: B023
        me, limit = self.me(), self.pick(2, 50)
        self.both("steal", lambda store: store.steal(me, 3, 6, limit))

    def edit(self):
        ids, owner, run_at = self.some(self.ids), self.me().owner, self.clock.now + 4
        self.both("owned", lambda store: store.owned(owner, ids))
        self.both("give_up", lambda store: store.give_up(owner, ids[:3]))
        self.both("cancel", lambda store: any(store.cancel(id, None) for id in ids[:1]))
        self.both("reschedule", lambda s: any(s.reschedule(id, run_at, None) for id in ids[1:2]))
        self.both("retry", lambda store: any(store.retry(id) for id in ids[2:4]))
        self.both("purge", lambda store: store.purge(8, 50))

    def ask(self):
        state, key = self.pick(None, "waiting", "running", "failed"), self.pick(None, *KEYS)
        search = Search(state, key, self.pick(None, *QUEUES), reverse=self.pick(True, False))
        self.both("find", lambda store: store.find(search, 3))
        filters = self.pick({}, {"key": key}) | self.pick({}, {"processing": state == "running"})
        self.both("exists", lambda store: store.exists(filters, None))
        self.both("neglected", lambda store: {*store.keys.neglected(50)})

    def step(self):
        self.clock.sleep(self.random.uniform(0.01, 0.5))
        usual = (self.insert, self.settle, self.capture, self.finish, self.take, self.edit)
        self.pick(*usual * 3, self.take, self.lose_engine, self.heartbeat, self.steal)()
        if self.pick(True, False):
            self.ask()


def _without_reports(roster):
    return roster._replace(nodes=[node._replace(report=None) for node in roster.nodes])


def _census(store):
    due_times = collections.defaultdict(list)
    for tally in store.census(1000).tallies:
        due_times[tally.queue, tally.stage] += [tally.first_run_at] * tally.jobs
    return {group: (len(times), min(times)) for group, times in due_times.items()}


def test_the_store_answers_as_sqlite_does(url, tmp_path):
    history = History([f"sqlite:///{tmp_path}/reference.db", url], seed=1)
    try:
        for _ in range(200):
            history.step()
        history.both("find", lambda store: store.find(Search(), 1000))
        history.both("census", _census)
        last = history.both("dump", lambda store: store.archive.dump("", 1000))[-1]
        copies = [last, last._replace(id="restored")]
        history.both("restore", lambda store: store.archive.restore(copies))
        history.both("dump", lambda store: store.archive.dump(last.id, 1000))
    finally:
        for store in history.stores:
            store.close()
    assert {"adopt", "claim", "fail", "steal", "neglected", "evict"} <= history.answered
