"""Runs a server's command and sees that it does not outlive its owner, however the owner ends.

Usage: guard.py OWNER_PID DIRECTORY KILL_SIGNAL COMMAND...

Each byte on standard input is the number of a signal to send to the command.
"""

import os
import pwd
import select
import shutil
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
            child.send_signal(int(kill_signal))
            child.wait()
            shutil.rmtree(directory, ignore_errors=True)
        elif select.select([sys.stdin], [], [], 0.05)[0]:
            for number in os.read(sys.stdin.fileno(), 16):
                child.send_signal(number)
    return child.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
