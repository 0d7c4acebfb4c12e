"""Runs a server's command and sees that it does not outlive its owner, however the owner ends.

Usage: guard.py OWNER_PID DIRECTORY KILL_SIGNAL COMMAND...

Each byte on standard input is the number of a signal to send to the command.
"""

import contextlib
import glob
import os
import pwd
import select
import shutil
import signal
import subprocess
import sys


def main(owner, directory, kill_signal, *command):
    account = {}
    if os.geteuid() == 0:  # Database servers refuse to run as root.
        nobody = pwd.getpwnam("nobody")
        account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        os.chown(directory, nobody.pw_uid, nobody.pw_gid)
    child = subprocess.Popen(command, cwd=directory, stdin=subprocess.DEVNULL, **account)

    while child.poll() is None:
        # The end of the pipe is not enough to go by: the owner's forked children hold it open.
        if os.getppid() != int(owner):
            _send(child, int(kill_signal))
            child.wait()
            shutil.rmtree(directory, ignore_errors=True)
        elif select.select([sys.stdin], [], [], 0.05)[0]:
            for number in os.read(sys.stdin.fileno(), 16):
                _send(child, number)
    return child.returncode


def _send(child, number):
    child.send_signal(number)
    signal_descendants(os.getpid(), signal.SIGCONT)  # A frozen server could not obey.


def signal_descendants(ancestor, number):
    """Signal every process below `ancestor`. PostgreSQL's share no process group."""
    signalled = {ancestor}
    # A generation at a time, so that a stopped parent forks no child that is missed.
    while children := {pid for pid, parent in _parents() if parent in signalled} - signalled:
        for pid in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        signalled |= children


def _parents():
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError), open(path, "rb") as stat:  # It may be gone.
            yield int(path.split("/")[2]), int(stat.read().rpartition(b")")[2].split()[1])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
