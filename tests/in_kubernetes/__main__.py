"""Runs a command beside a one-node Kubernetes cluster, with KUBECONFIG set.

A kubelet rewrites kernel settings for the whole machine. So everything runs in new namespaces,
under a cgroup of its own, and sees those settings only as private files. It needs root and
cgroup v1. Loopback inside is the namespace's own, and all ends with the command.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.in_kubernetes import node
from tests.in_kubernetes.admin import CLUSTER
from tests.support import conda
from tests.support.servers import ServerMissingError
from tests.support.waiting import wait_until

VERSION = "1.34.3"
CGROUPS = Path("/sys/fs/cgroup")
CONTROLLERS = (
    "cpu",
    "cpuacct",
    "cpuset",
    "memory",
    "devices",
    "freezer",
    "blkio",
    "pids",
    "systemd",
)
INSIDE = "--inside"
# What the kubelet wants to find.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def install():
    """Return the directories of the programs. containerd is unpacked, so that no service starts."""
    if os.geteuid() or not all((CGROUPS / name / "cgroup.procs").exists() for name in CONTROLLERS):
        raise ServerMissingError("a kubelet needs root, and cgroup v1 with each controller apart")
    runtime = conda.installs() / "containerd"
    if not (runtime / "usr/sbin/runc").exists():
        with tempfile.TemporaryDirectory() as downloads:
            run("apt-get", "-qq", "download", "containerd", "runc", cwd=downloads)
            for package in sorted(Path(downloads).glob("*.deb")):
                run("dpkg", "--extract", package, runtime)
    kubernetes = conda.install("kubernetes-server", VERSION)
    return [kubernetes / "bin", runtime / "usr/bin", runtime / "usr/sbin"]


@contextlib.contextmanager
def own_cgroups():
    """A child of each of our cgroups, which the cluster takes for the root."""
    lines = (line.split(":") for line in Path("/proc/self/cgroup").read_text().split())
    ours = {name.removeprefix("name="): path for _, name, path in lines}
    made = []
    try:
        for name in CONTROLLERS:
            parent = CGROUPS / name / ours[name].lstrip("/")
            (group := parent / f"mistral-sched-{os.getpid()}").mkdir()
            made.append(group)
            for file in ("cpuset.cpus", "cpuset.mems") if name == "cpuset" else ():
                (group / file).write_text((parent / file).read_text())
        yield made
    finally:
        for group in made:
            wait_until(lambda group=group: remove_cgroup(group), message=f"{group} to empty")


def remove_cgroup(group):
    with contextlib.suppress(OSError):
        for directory, _, _ in os.walk(group, topdown=False):
            os.rmdir(directory)
    return not group.exists()


def outside(command):
    path = os.pathsep.join(map(str, [Path(sys.executable).parent, *install(), os.environ["PATH"]]))
    with own_cgroups() as groups, tempfile.TemporaryDirectory(prefix="mistral-sched-") as state:

        def enter_cgroups():
            for group in groups:
                (group / "cgroup.procs").write_text(str(os.getpid()))

        namespaces = ["--net", "--pid", "--mount", "--cgroup", "--uts", "--ipc"]
        unshare = ["unshare", *namespaces, "--fork", "--kill-child", "--mount-proc"]
        return subprocess.run(
            [*unshare, sys.executable, "-m", __package__, INSIDE, state, *command],
            env=os.environ
            | {"PATH": path}
            | dict.fromkeys(("KUBECONFIG", CLUSTER), f"{state}/kubeconfig"),
            preexec_fn=enter_cgroups,
        ).returncode


def confine(state):
    assert os.getpid() == 1, "this would change the machine's own mounts"
    run("hostname", node.NAME)
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", f"{node.ADDRESS}/32", "dev", "lo")
    (state / "hosts").write_text(f"127.0.0.1 localhost {node.NAME}\n")
    run("mount", "--bind", state / "hosts", "/etc/hosts")
    run("mount", "-t", "sysfs", "-o", "ro", "sysfs", "/sys")
    for directory in ("/run", "/var/lib", "/var/log", CGROUPS):
        run("mount", "-t", "tmpfs", "tmpfs", directory)
    for name in CONTROLLERS:
        (CGROUPS / name).mkdir()
        option = "none,name=systemd" if name == "systemd" else name
        run("mount", "-t", "cgroup", "-o", option, "cgroup", CGROUPS / name)
    run("mount", "--bind", "/proc/sys", "/proc/sys")
    run("mount", "-o", "remount,bind,ro", "/proc/sys")
    for number, (name, value) in enumerate(KERNEL_SETTINGS.items()):
        (private := Path(f"/run/setting-{number}")).write_text(f"{value}\n")
        run("mount", "--bind", private, f"/proc/sys/{name}")
    run("mount", "--bind", "/dev/null", "/dev/kmsg")
    run("mount", "--make-rshared", "/")


def inside(state, command):
    confine(state)
    node.start(state)
    started = subprocess.Popen(command)
    while True:  # as the first process, we must reap every orphan
        pid, status = os.wait()
        if pid == started.pid:
            return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    if sys.argv[1] == INSIDE:
        sys.exit(inside(Path(sys.argv[2]), sys.argv[3:]))
    try:
        sys.exit(outside(sys.argv[1:]))
    except ServerMissingError as error:
        print(f"NOT TESTED: {error}", file=sys.stderr)
        sys.exit(1 if os.environ.get("CI") else 0)
