"""${message}"""

from alembic.operations import Operations

revision = "${up_revision}"
down_revision = "${down_revision}"


def upgrade(op: Operations) -> None:
    """Use the functions of steps.py, so that this can be cut short and run again."""


def downgrade(op: Operations) -> None:
    """Have losses.py refuse whatever the older format cannot hold."""
