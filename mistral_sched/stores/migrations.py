"""How a store's format is created and changed. See `Store.migrations`."""

from __future__ import annotations

import abc
from collections.abc import Iterable

from mistral_sched.config.settings import Settings
from mistral_sched.errors import SchemaError

REVISION = "0003"
"""The format that this version reads and writes."""


class Migrations(abc.ABC):
    def __init__(self, url: str, settings: Settings) -> None:
        self.url = url
        self.settings = settings

    @abc.abstractmethod
    def current(self) -> str | None:
        """The stored format's revision, or None if nothing has been created."""

    @abc.abstractmethod
    def upgrade(self) -> str:
        """Create the format or bring it up to date, and return its revision.

        It may be cut short, and run again.

        Raises:
            SchemaError: An engine or a worker of an older version is live.
        """

    @abc.abstractmethod
    def upgrade_sql(self, since: str | None) -> list[str]:
        """The statements that upgrade from a revision, or from nothing. It does not connect."""

    @abc.abstractmethod
    def downgrade(self, to: str | None) -> str:
        """Go back to a revision, by default the one before this version's, and return it.

        Raises:
            SchemaError: Jobs would lose something. Nothing is changed.
        """


def refuse_if_live(location: str, nodes: Iterable[tuple[str, str]]) -> None:
    """Raise if there is any of these nodes, each given as its role and its name."""
    if live := sorted(f"{role} {name}" for role, name in nodes):
        raise SchemaError(
            f"cannot change the schema of {location} while these are live: {', '.join(live)}; "
            "stop them, and run this again. One that was killed is live for engine_timeout more"
        )
