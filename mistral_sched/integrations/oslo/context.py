"""Carries the current oslo.context to jobs, so that their log lines have its request id."""

from __future__ import annotations

import contextlib
from typing import Any

from mistral_sched.integrations import needs_extra

with needs_extra("oslo"):
    from oslo_context.context import RequestContext, get_current
    from oslo_serialization import jsonutils


class OsloContext:
    """Pass one as `context`. `context_class` is the service's own subclass of RequestContext."""

    def __init__(self, context_class: type[RequestContext] = RequestContext) -> None:
        self._class = context_class

    def save(self) -> Any:
        current = get_current()
        # As oslo.messaging would send it: subclasses put tuples and datetimes in theirs.
        return None if current is None else jsonutils.loads(jsonutils.dumps(current.to_dict()))

    def restore(self, saved: Any) -> contextlib.AbstractContextManager[object]:
        """A job that was scheduled with no context gets an empty one, with a new request id.

        It stays current until the worker's next job, and so labels our report of a failure too.
        """
        self._class.from_dict(saved or {}).update_store()
        return contextlib.nullcontext()
