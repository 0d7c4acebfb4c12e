"""The options as keywords, for type checkers. A test keeps this in step with `OptionValues`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypedDict

# Each may be text, as it comes from the environment. None asks for the default.
_Number = float | str | None
_Whole = int | str | None
_Names = Collection[str] | None


class Keywords(TypedDict, total=False):
    scheduler_type: str | None
    transport_url: str | None
    connection_parameters: str | None
    backend_url: str | None
    fixed_delay: _Number
    random_delay: _Number
    batch_size: _Whole
    in_memory_workers: _Whole
    queues: _Names | Mapping[str, int | str]
    captured_job_timeout: _Number
    pickup_job_after: _Number
    heartbeat_interval: _Number
    engine_timeout: _Number
    session_locks: bool | str | None
    coordinator: str | None
    max_in_memory_jobs: _Whole
    max_deliveries: _Whole
    max_job_size: _Whole
    failed_job_retention: _Number
    finished_job_retention: _Number
    allowed_modules: _Names
    imports: _Names
    listener_classes: _Names
    context_class: str | None
    node_name: str | None
    legacy_table: str | None
    schema: str | None
    store_timeout: _Number
    executor: str | None
    queue_executors: _Names | Mapping[str, int | str]
    in_memory_tasks: _Whole
    kill_grace: _Number
    process_max_jobs: _Whole
    process_max_memory: _Whole
    role: str | None
    celery_app: str | None
    broker_prefix: str | None
    broker_timeout: _Number
    broker_wake_ups: bool | str | None
    quorum_queues: bool | str | None
    resend_after: _Number
    send_deadline: _Number
    pod_template: str | None
    namespace: str | None
    kubeconfig: str | None
    start_timeout: _Number
    keep_failed_pods: bool | str | None
