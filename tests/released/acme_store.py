"""A third party's store, written for 0.1.0 from its docs/write-a-backend.md. Never edit it.

It has the abstract methods of that release and no others, and keeps its jobs in SQLite.
"""

from mistral_sched.stores import open_store, store_class
from mistral_sched.stores.base import Store


def _sqlite(url):
    return url.replace("acme://", "sqlite://", 1)


class AcmeStore(Store):
    def __init__(self, connection, settings, clock):
        self._inner = inner = open_store(_sqlite(connection), settings, clock)
        self.clock = inner.clock
        self.registry = inner.registry
        self.keys = inner.keys
        self.schedules = inner.schedules
        self.archive = inner.archive

    @classmethod
    def upgrade(cls, url, settings):
        return store_class(_sqlite(url)).upgrade(_sqlite(url), settings)

    @classmethod
    def revision(cls, url, settings):
        return store_class(_sqlite(url)).revision(_sqlite(url), settings)

    def insert(self, jobs):
        return self._inner.insert(jobs)

    def renew(self, captures):
        return self._inner.renew(captures)

    def complete(self, captures):
        return self._inner.complete(captures)

    def fail(self, capture, failure):
        return self._inner.fail(capture, failure)

    def release(self, captures, *, started):
        return self._inner.release(captures, started=started)

    def still_held(self, captures):
        return self._inner.still_held(captures)

    def capture(self, owner, ids, ahead):
        return self._inner.capture(owner, ids, ahead)

    def claim(self, worker, ids, ahead):
        return self._inner.claim(worker, ids, ahead)

    def owned(self, owner, ids):
        return self._inner.owned(owner, ids)

    def read_ahead(self, claimant, after, until, limit):
        return self._inner.read_ahead(claimant, after, until, limit)

    def adopt(self, claimant, since, until, limit):
        return self._inner.adopt(claimant, since, until, limit)

    def adopt_urgent(self, claimant, limit):
        return self._inner.adopt_urgent(claimant, limit)

    def give_up(self, owner, ids):
        return self._inner.give_up(owner, ids)

    def steal(self, claimant, expiry, overdue, limit):
        return self._inner.steal(claimant, expiry, overdue, limit)

    def revive(self, claimant, skip, limit):
        return self._inner.revive(claimant, skip, limit)

    def purge(self, older_than, limit):
        return self._inner.purge(older_than, limit)

    def announce(self, hint):
        return self._inner.announce(hint)

    def exists(self, filters, session):
        return self._inner.exists(filters, session)

    def get(self, job_id, session=None):
        return self._inner.get(job_id, session)

    def find(self, search, limit, effort=None):
        return self._inner.find(search, limit, effort)

    def census(self, effort):
        return self._inner.census(effort)

    def retry(self, job_id):
        return self._inner.retry(job_id)

    def cancel(self, job_id, session):
        return self._inner.cancel(job_id, session)

    def reschedule(self, job_id, run_at, session):
        return self._inner.reschedule(job_id, run_at, session)

    def close(self):
        return self._inner.close()
