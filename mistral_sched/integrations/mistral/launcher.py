"""`mistral-sched-server`, which is `mistral-server` with one more choice of scheduler."""

from __future__ import annotations

import sys

from oslo_config import types

from mistral_sched.config import MISTRAL_PLUG_IN
from mistral_sched.integrations import needs_extra


def allow_plug_in() -> None:
    """Mistral finds schedulers by entry point, yet its option accepts only its own two."""
    with needs_extra("mistral"):
        from mistral.config import scheduler_type_opt as option

    option.type = types.String(choices=list({**option.type.choices, MISTRAL_PLUG_IN: None}))


def main() -> None:
    try:
        with needs_extra("mistral"):
            from mistral.cmd import launch
    except ModuleNotFoundError as error:
        sys.exit(f"mistral-sched-server: {error}")
    allow_plug_in()
    launch.main()
