"""The kinds of job. Every engine schedules a mix of them, and so does one client."""

from chaos.workloads.base import Workload
from chaos.workloads.controls import Controlled
from chaos.workloads.executors import Coroutines, Fatal, InPods
from chaos.workloads.limits import Limited
from chaos.workloads.pauses import Paused
from chaos.workloads.plain import Plain
from chaos.workloads.transactional import Transactional
from chaos.workloads.unguarded import Unguarded
from chaos.workloads.workflows import Workflows

WORKLOADS: dict[str, Workload] = {
    "plain": Plain(),
    "transactional": Transactional(),
    "unguarded": Unguarded(),
    "controls": Controlled(),
    "limits": Limited(),
    "pauses": Paused(),
    "workflows": Workflows(),
    "coroutines": Coroutines(),
    "fatal": Fatal(),
    "pods": InPods(),
}
