"""What a scheduler needs of a store. It keeps rows; `mistral_sched.rules` says what they mean.

Methods speak in batches. Each returns within `store_timeout`, or raises `StoreUnavailable`.
`tx` is the caller's transaction, which is never committed here.
"""

from __future__ import annotations

import abc
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from mistral_sched.clock import StoreClock
from mistral_sched.records import Edit, Finished, Job, Node, Roster, Row, Step, StepKind, Timer
from mistral_sched.stores.migrations import Migrations
from mistral_sched.stores.queries import Filter, JobCounts, Lookup, Order, Page, Position
from mistral_sched.stores.sessions import Notifier, SessionLocks

Transaction = Any
"""Whatever the store can join, such as a SQLAlchemy Session."""
R = TypeVar("R", bound=Row)

_CALLS_AT_ONCE = 1000

NO_SESSIONS = "this store cannot join a transaction; leave out the session, or use a SQL store"
NO_SCHEMAS = "the option schema works only on PostgreSQL; unset it for this store"


class Unowned(NamedTuple):
    """The jobs due in a span that have no live owner. Of those due together, any may be first."""

    since: float
    until: float
    skip_low: bool = False
    """Leave out those that `Low` finds."""


class Urgent(NamedTuple):
    """The due jobs with a priority above 0 and no live owner, the highest first."""


class Low(NamedTuple):
    """As `Urgent`, for the priorities below 0. A job that holds a slot of a limit is left out."""


class Overdue(NamedTuple):
    """Other owners' jobs that were captured, or fell due, more than so many seconds ago."""

    captured: float
    waiting: float


Search = Unowned | Urgent | Low | Overdue


@dataclasses.dataclass
class Changes:
    """What a plan wants written."""

    edits: list[Edit] = dataclasses.field(default_factory=list)
    inserts: list[Job] = dataclasses.field(default_factory=list)
    put: list[Row | Finished | Step] = dataclasses.field(default_factory=list)
    """A row replaces any that has its key. A record or a step must be new."""
    delete: list[Row] = dataclasses.field(default_factory=list)


class Diagnosis(NamedTuple):
    database: str
    server: str
    """The two tell stores apart, whatever address they were reached by. No row is used, so a copy
    differs in one or both. A failover or a restart may change `server`, but never `database`."""
    version: str | None = None
    """Of a database that is linked into this process."""
    warnings: Sequence[str] = ()


class View(abc.ABC):
    """What a plan can read: all that was committed before its locks were taken."""

    locked: Collection[str] = ()
    """The ids of jobs that an earlier run of the plan could not edit, though they are unchanged."""

    @abc.abstractmethod
    def get(self, ids: Collection[str]) -> list[Job]:
        """As `Store.get`."""

    @abc.abstractmethod
    def read(self, kind: type[R], keys: Collection[str] | None = None) -> list[R]:
        """As `Store.read`."""

    @abc.abstractmethod
    def first(
        self, by: Literal["key", "limit_name"], names: Collection[str], where: Filter, count: int
    ) -> list[Job]:
        """Each name's first `count` jobs that match, in each of the filter's states. None is whole.

        A key's are the first by due time and id. If the filter has no states, any of its jobs do.
        A limit's are the first in each of the filter's queues, by priority, due time and id.
        The cost does not grow with the jobs behind those. All of a name's states are read at one
        moment, so a job that moves between them is not missed.
        """

    @abc.abstractmethod
    def slots(self, names: Collection[str]) -> Counter[tuple[str, str]]:
        """How many jobs of these limits are ready, by limit and queue."""


class Store(abc.ABC):
    """Made as `Store(connection, settings, clock)`. See `stores.open_store`."""

    migrations: ClassVar[type[Migrations]]
    joins_transactions: ClassVar[bool]
    """If not, a `tx` is refused before it reaches the store."""
    max_edits: int
    """How many locks and edits, together, one decision can have."""
    pause_between_batches: float = 0
    """How long a run of large writes must leave the store free, for other writers to get in."""
    clock: StoreClock
    notifier: Notifier
    session_locks: Callable[[], SessionLocks] | None
    """Opens a connection for locks, if the server frees them when that ends."""
    url: str
    """How another process reaches this store. It is secret."""
    connector: Callable[[], Callable[[str], object] | None]
    """Gives what a child process needs to connect from `url`, if the URL is not enough."""

    # Writing jobs.

    @abc.abstractmethod
    def insert(
        self, jobs: Sequence[Job], tx: Transaction = None, *, if_key_unused: bool = False
    ) -> bool:
        """Store all of the jobs just as they are, or none. Return whether they were stored.

        `if_key_unused` is for one job and no `tx`. The job is stored, under its key's lock, only if
        every job with that key has failed. A store for which `decide` is as quick returns False.
        """

    @abc.abstractmethod
    def capture(
        self, owner: str, ids: Sequence[str], ahead: float, *, from_anyone: bool = False
    ) -> list[Job]:
        """Capture those of the owner's jobs that are due within `ahead` seconds.

        That raises their `token` and `attempt`. A job that the owner has captured already keeps
        both, so a call whose reply was lost can be repeated. `from_anyone` also takes ready jobs
        that wait, whoever owns them.

        The jobs lack `error`, `errors` and `progress`. A large call may be left `UNREAD`, with no
        context. Their `captured_at` need only be about right.
        """

    @abc.abstractmethod
    def renew(self, jobs: Sequence[Job]) -> dict[str, bool]:
        """Push back the captures' expiry. Return whether each job renewed has been cancelled."""

    @abc.abstractmethod
    def change(
        self, edits: Sequence[Edit], tx: Transaction = None, *, wait: bool = False
    ) -> set[str]:
        """Make each edit whose job is as it was read. Return the ids of those jobs.

        A job that somebody has locked is passed over, unless there is `wait` or a `tx`. So it is in
        every other method that writes.

        Raises:
            InvalidJob: An edit is too large for this store. Others may have been made.
        """

    @abc.abstractmethod
    def take(self, owner: str, queue: str, which: Search, limit: int) -> list[Timer]:
        """Become the owner of the first such ready jobs. Fewer than `limit` means no more.

        A job that was captured waits again, with one more crash.
        """

    @abc.abstractmethod
    def claim(self, owner: str, queue: str, which: Unowned, limit: int) -> list[Job]:
        """As `take` and then `capture`, for jobs that are due. It should cost one write."""

    @abc.abstractmethod
    def give_up(self, owner: str, ids: Sequence[str]) -> set[str]:
        """Leave with no owner those of the owner's jobs that wait."""

    @abc.abstractmethod
    def decide(self, locks: Collection[str], plan: Callable[[View], Changes]) -> None:
        """Read and write as one step, which excludes every other that locks one of these names.

        The changes are made whole or not at all. Whenever they cannot be, `plan` runs again.
        A key is locked under its own text.
        """

    @abc.abstractmethod
    def purge(self, limit: int) -> int:
        """Remove up to `limit` records, and as many rows of each small table, that have expired."""

    # Reading.

    @abc.abstractmethod
    def timers(self, owner: str, queue: str, after: Timer, until: float, limit: int) -> list[Timer]:
        """The owner's jobs that sort after a timer and are due by `until`, in order."""

    @abc.abstractmethod
    def get(
        self, ids: Collection[str], tx: Transaction = None, *, whole: bool = False
    ) -> list[Job]:
        """Those of the jobs that exist, ticks included. With `tx`, as a write in it would see them.

        Unless it is `whole`, a job may lack its errors, its progress, and all of its call but
        `func_name`. Its arguments are then `UNREAD`.
        """

    @abc.abstractmethod
    def find(
        self,
        where: Filter,
        limit: int | None,
        tx: Transaction = None,
        *,
        order: Order = "run_at",
        reverse: bool = False,
        after: Position | None = None,
        max_rows: int | None = None,
        whole: bool = False,
    ) -> Page:
        """The first jobs that match. With `tx`, those that it has inserted are found too.

        With `max_rows`, give up after passing over about so many jobs. The page may then be short,
        or empty, and still have a `next`. Following `next` finds each unchanged job exactly once.
        """

    def calls(self) -> Iterator[list[Job]]:
        """Every job but the ticks, a page at a time. Override it if that can be done faster.

        A job needs only its id, state, queue, options and call, without the context. Large
        arguments may be `UNREAD`.
        """
        after: Position | None = Position("", "")
        while after:
            jobs, after = self.find(Filter(), _CALLS_AT_ONCE, order="id", after=after)
            yield jobs

    @abc.abstractmethod
    def exists(self, where: Filter, tx: Transaction = None) -> bool:
        """Whether a job matches, now or once `tx` commits."""

    @abc.abstractmethod
    def count(self, where: Filter, max_rows: int | None = None) -> JobCounts:
        """Count the jobs that match, by queue and stage.

        Counting a stage may stop once `max_rows` jobs have been read. The earliest are read first,
        so that the oldest due job is not missed.
        """

    @abc.abstractmethod
    def history(self, lookup: Lookup, limit: int) -> list[Finished]:
        """The records that have not expired, latest first."""

    @abc.abstractmethod
    def steps(
        self,
        job_id: str,
        kind: StepKind | None = None,
        prefix: str = "",
        limit: int | None = None,
        tx: Transaction = None,
        *,
        token: int | None = None,
    ) -> list[Step]:
        """All of a job's steps, or else the first of one kind whose names begin with `prefix`.

        The order is the store's own, but a name comes before the longer ones that begin with it.
        With `tx`, those that it has written are found too. With `token`, none is found unless the
        job is running with that token at the moment of the read.
        """

    @abc.abstractmethod
    def read(self, kind: type[R], keys: Collection[str] | None = None) -> list[R]:
        """The rows of a small table that have these keys, or all of them."""

    # Nodes. An owner that is not listed is dead.

    @abc.abstractmethod
    def register(self, node: Node) -> None:
        """Add a node. Doing so twice is harmless."""

    @abc.abstractmethod
    def heartbeat(self, node: Node, soon: float, since: float = -math.inf) -> Roster:
        """Write the node's time, `stopping` and `report`, if it is listed, and look for work.

        A stopping engine keeps its captures, but its waiting jobs count as unowned. Jobs that fell
        due before `since` may be overlooked.
        """

    @abc.abstractmethod
    def nodes(self) -> list[Node]:
        """All of them, with their reports, which a roster may leave out."""

    @abc.abstractmethod
    def remove_node(self, node_id: str, heartbeat_at: float | None = None) -> bool:
        """With `heartbeat_at`, only if the node has had no heartbeat since that one."""

    # The connection.

    def adapt(self, tx: Transaction) -> Transaction:
        """What may stand for `tx` in the next few calls, which then cost less."""
        return tx

    @abc.abstractmethod
    def after_commit(self, tx: Transaction, callback: Callable[[], None]) -> None:
        """Call back once `tx` has committed. It may also be called when a savepoint was undone."""

    @abc.abstractmethod
    def is_conflict(self, error: BaseException) -> bool:
        """Whether an error from a caller's transaction says that it lost to another."""

    @abc.abstractmethod
    def check(self, *, writable: bool = False) -> Diagnosis:
        """With `writable`, raise if an engine could not write here. Nothing is changed."""

    @abc.abstractmethod
    def close(self) -> None:
        """Drop idle connections. The store stays usable."""
