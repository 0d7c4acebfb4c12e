"""${message}"""

from mistral_sched.stores.sql.migration.additions import Addition

revision = "${up_revision}"
down_revision = "${down_revision}"
compatible_from = None  # or the oldest revision whose engines may start on this one

ADDITIONS: list[Addition] = []


def unknown_before(status: int, controls: dict[str, object]) -> list[str]:
    """What the revision before this one would not understand of a job."""
    return []
