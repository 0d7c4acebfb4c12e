"""`mistral-sched-server`, which is `mistral-server` with one more choice of scheduler."""

from __future__ import annotations

import sys
from pathlib import Path

from oslo_config import types

from mistral_sched.config.options import MISTRAL_PLUG_IN
from mistral_sched.integrations import needs_extra

_SERVER = "mistral-server"


def allow_plug_in() -> None:
    """Mistral finds schedulers by entry point, yet its option accepts only its own two."""
    with needs_extra("mistral"):
        from mistral.config import scheduler_type_opt as option

    option.type = types.String(choices=list({**option.type.choices, MISTRAL_PLUG_IN: None}))


def take_servers_name() -> None:
    """Default config files, the log file and the syslog tag are named after the program."""
    from oslo_log import handlers  # type: ignore[import-not-found, unused-ignore]

    sys.argv[0] = str(Path(sys.argv[0]).with_name(_SERVER))
    # oslo.log goes by the outermost frame's file, and has no setting for the name.
    handlers._get_binary_name = lambda: _SERVER


def main() -> None:
    try:
        with needs_extra("mistral"):
            from mistral.cmd import launch
    except ModuleNotFoundError as error:
        sys.exit(f"mistral-sched-server: {error}")
    allow_plug_in()
    take_servers_name()
    launch.main()
