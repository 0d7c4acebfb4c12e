import time
from pathlib import Path

from mistral_sched import current_job

start_peer = None


def spin_until_stolen(flag):
    if current_job().attempt > 1:
        Path(flag).touch()
        return
    from eventlet.patcher import original

    start_peer()
    give_up_at = time.monotonic() + 60
    while not Path(flag).exists() and time.monotonic() < give_up_at:
        original("time").sleep(0.05)  # holds the hub, as computing would
