from mistral_sched import current_job
from tests.support.jobs import reported


def fail_once(**reporting):
    with reported(**reporting):
        if current_job().attempt == 1:
            raise ValueError("not yet")
