"""Has jobs join the transactions of oslo.db's enginefacade."""

from __future__ import annotations

from typing import Any

from mistral_sched.integrations import needs_extra

with needs_extra("oslo"):
    from oslo_context.context import get_current
    from oslo_db.exception import NoEngineContextEstablished
    from oslo_db.sqlalchemy import enginefacade


class FacadeSessions:
    """Pass one as `session_provider`. It gives the writer that is open on the current context.

    `facade` is the service's `enginefacade.transaction_context()`; by default, the global one.
    """

    def __init__(self, facade: Any = enginefacade) -> None:
        self._writer = facade.writer

    def __call__(self) -> Any:
        context = get_current()
        if context is None:
            return None
        # The public attributes exist only on decorated classes, and do not tell reader from writer.
        try:
            transaction = enginefacade._transaction_ctx_for_context(context)
        except NoEngineContextEstablished:
            return None
        # A reader never commits, and another facade's database has no engine looking at it.
        if transaction.mode is not enginefacade._WRITER:
            return None
        if transaction.factory.get_writer_engine() is not self._writer.get_engine():
            return None
        return transaction.session or transaction.connection
