"""Carries the OpenTelemetry trace from `schedule()` to a span around the job."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from mistral_sched.integrations import needs_extra
from mistral_sched.listeners import Attempt, Listener

with needs_extra("opentelemetry"):
    from opentelemetry import context, propagate, trace


class TracingListener(Listener):
    def __init__(self, tracer_provider: trace.TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("mistral_sched", tracer_provider=tracer_provider)

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        propagate.inject(headers)
        return headers

    @contextlib.contextmanager
    def around(self, attempt: Attempt) -> Iterator[None]:
        attributes: dict[str, str | int | float] = {
            "messaging.system": "mistral_sched",
            "messaging.operation.type": "process",
            "messaging.destination.name": attempt.queue,
            "messaging.message.id": attempt.job_id,
            "mistral_sched.attempt": attempt.number,
            "mistral_sched.lateness": attempt.lateness,
        }
        token = context.attach(propagate.extract(attempt.headers))  # baggage comes along
        try:
            with self._tracer.start_as_current_span(
                attempt.func_name, kind=trace.SpanKind.CONSUMER, attributes=attributes
            ) as span:
                yield
                span.set_attribute("mistral_sched.outcome", str(attempt.outcome))
                if attempt.error is not None:
                    span.set_status(trace.StatusCode.ERROR, attempt.error.rpartition("\n")[2])
        finally:
            context.detach(token)
