"""A small OpenStack-style service with an embedded scheduler.

python engine.py --config-file engine.conf serve
python engine.py --config-file engine.conf reserve room-1 --seconds 5
"""

import sys

from oslo_config import cfg
from oslo_context import context
from oslo_db import exception, options
from oslo_db.sqlalchemy import enginefacade
from oslo_log import log
from oslo_service import backend

import reservations
from mistral_sched import create_scheduler
from mistral_sched.integrations.oslo.context import OsloContext
from mistral_sched.integrations.oslo.db import FacadeSessions
from mistral_sched.integrations.oslo.service import SchedulerService

CONF = cfg.CONF


def add_commands(commands):
    commands.add_parser("serve")
    reserve = commands.add_parser("reserve")
    reserve.add_argument("what")
    reserve.add_argument("--seconds", type=float, default=5)


def serve(scheduler):
    from oslo_service import service  # only once the backend is chosen

    launcher = service.launch(CONF, SchedulerService(scheduler), workers=CONF.workers)
    return launcher.wait()


def main():
    CONF.register_opt(cfg.IntOpt("workers", default=1, min=1, help="Engines to fork."))
    CONF.register_cli_opt(cfg.SubCommandOpt("command", handler=add_commands))
    options.set_defaults(CONF)
    log.register_options(CONF)
    CONF(sys.argv[1:], default_config_files=[])
    log.setup(CONF, "engine")

    database = enginefacade.writer.get_engine()
    reservations.table.create(database, checkfirst=True)
    scheduler = create_scheduler(
        database, conf=CONF, session_provider=FacadeSessions(), context=OsloContext()
    )
    if CONF.command.name == "serve":
        return serve(scheduler)
    request = context.RequestContext()
    try:
        reservations.reserve(request, scheduler, CONF.command.what, CONF.command.seconds)
    except exception.DBDuplicateEntry:
        return f"{CONF.command.what} is taken"
    return 0


if __name__ == "__main__":
    backend.init_backend(backend.BackendType.THREADING)
    sys.exit(main())
