"""The service's own work: a reservation expires some time after it is made."""

import sqlalchemy as sa
from oslo_context import context
from oslo_db.sqlalchemy import enginefacade
from oslo_log import log

from mistral_sched import SchedulerJob, current_job

LOG = log.getLogger(__name__)

table = sa.Table(
    "reservations",
    sa.MetaData(),
    sa.Column("name", sa.String(64), primary_key=True),
    sa.Column("state", sa.String(16), nullable=False),
)


def reserve(request, scheduler, name, seconds):
    """The row and its job are stored together or not at all."""
    with enginefacade.writer.using(request) as session:
        scheduler.schedule(SchedulerJob(seconds, func_name=expire, func_args={"name": name}))
        session.execute(table.insert().values(name=name, state="held"))
    LOG.info("Reserved %s", name)


def expire(name):
    """Completing the job in its own transaction makes the update happen exactly once."""
    with enginefacade.writer.using(context.get_current()) as session:
        session.execute(table.update().where(table.c.name == name).values(state="expired"))
        current_job().complete(session)
    LOG.info("Expired %s", name)  # with the request id of `reserve`
