"""The kinds of job. Every engine schedules a mix of them, and so does one client."""

from chaos.workloads.base import Workload
from chaos.workloads.controls import Controlled
from chaos.workloads.plain import Plain
from chaos.workloads.transactional import Transactional

WORKLOADS: dict[str, Workload] = {
    "plain": Plain(),
    "transactional": Transactional(),
    "controls": Controlled(),
}
