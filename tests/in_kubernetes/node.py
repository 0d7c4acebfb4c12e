"""Starts the cluster's programs. Call it only within the namespaces that `__main__` makes."""

import contextlib
import hashlib
import io
import json
import os
import secrets
import subprocess
import tarfile
from pathlib import Path

import httpx

from tests.in_kubernetes.admin import IMAGE, Admin
from tests.support.waiting import wait_until

NAME = "node"
ADDRESS = "10.250.0.1"
PORT = 6443
_CONTROLLERS = (
    "serviceaccount,resourcequota,deployment,replicaset,root-ca-cert-publisher,nodelifecycle"
)
_PAUSE = """
#include <signal.h>
#include <unistd.h>
int main(void) { signal(SIGTERM, _exit); pause(); }
"""
_CONTAINERD = """
version = 2
root = "{state}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "/run/cni", conf_dir = "/run/cni" }}
"""
_NO_EVICTION = ("memory.available", "nodefs.available", "nodefs.inodesFree", "imagefs.available")
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "cgroupRoot": "/",
    "enforceNodeAllocatable": [],
    "evictionHard": dict.fromkeys(_NO_EVICTION, "0%"),
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    "resolvConf": "",
    "volumePluginDir": "/run/volume-plugins",
}


def start(state):
    assert os.getpid() == 1, "a kubelet must be confined"

    def spawn(program, **flags):
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with (state / f"{program}.log").open("wb") as log:
            environment = {"PATH": os.environ["PATH"], "HOME": str(state)}
            subprocess.Popen(
                [program, *arguments], cwd=state, env=environment, stdout=log, stderr=log
            )

    def logs():
        return "\n".join(f"{log.name}: {log.read_text()[-1500:]}" for log in state.glob("*.log"))

    _write_files(state)
    spawn("etcd", data_dir="/run/etcd")
    spawn("containerd", config="containerd.toml")
    spawn(
        "kube-apiserver",
        etcd_servers="http://127.0.0.1:2379",
        bind_address="127.0.0.1",
        advertise_address=ADDRESS,
        tls_cert_file="certificate",
        tls_private_key_file="key",
        token_auth_file="tokens",
        authorization_mode="RBAC",
        service_account_issuer="test",
        service_account_key_file="certificate",
        service_account_signing_key_file="key",
        service_cluster_ip_range="10.251.0.0/24",
    )
    wait_until(Path("/run/containerd/containerd.sock").exists, 60, logs)
    load = ["ctr", "--namespace=k8s.io", "images", "import", "-"]
    subprocess.run(load, input=_image(state), stdout=subprocess.DEVNULL, check=True)
    admin = Admin("default")

    def answer(path):
        with contextlib.suppress(httpx.HTTPError):
            return admin.http.get(path).raise_for_status().text
        return ""

    wait_until(lambda: answer("/readyz"), 120, logs)
    alone = {"kubeconfig": "kubeconfig", "leader_elect": "false", "secure_port": 0}
    spawn("kube-scheduler", **alone)
    spawn(
        "kube-controller-manager",
        **alone,
        controllers=_CONTROLLERS,
        root_ca_file="certificate",
        flex_volume_plugin_dir=_KUBELET["volumePluginDir"],
    )
    spawn("kubelet", config="kubelet.json", kubeconfig="kubeconfig", node_ip=ADDRESS)

    def is_ready():
        described = answer(f"/api/v1/nodes/{NAME}")
        return "KubeletReady" in described and "not-ready" not in described

    wait_until(is_ready, 120, logs)


def _write_files(state):
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key", "-out", "certificate"]
    subprocess.run([*request.split(), *names], cwd=state, check=True, capture_output=True)
    token = secrets.token_hex()
    (state / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    server = {
        "server": f"https://127.0.0.1:{PORT}",
        "certificate-authority": f"{state}/certificate",
    }
    (state / "kubeconfig").write_text(Admin.kubeconfig(server, token, "default"))
    (state / "kubelet.json").write_text(json.dumps(_KUBELET))
    (state / "containerd.toml").write_text(_CONTAINERD.format(state=state, image=IMAGE))
    Path("/run/cni").mkdir()  # pods use the host's network, but the node is not ready without this
    network = {"cniVersion": "0.3.1", "name": "none", "plugins": [{"type": "loopback"}]}
    Path("/run/cni/none.conflist").write_text(json.dumps(network))


def _image(state):
    """It has a program that waits, for pods' sandboxes, and links into the /usr that pods mount."""
    root = state / "image"
    for directory in ("usr", "tmp"):
        (root / directory).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    compile_c = ["gcc", "-static", "-x", "c", "-", "-o", root / "pause"]
    subprocess.run(compile_c, input=_PAUSE, text=True, check=True)
    layer = subprocess.check_output(["tar", "-c", "-C", root, "."])
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "os": "linux",
        "config": {"Entrypoint": ["/pause"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config", "RepoTags": [IMAGE], "Layers": ["layer"]}]
    files = {"config": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, data in (files | {"layer": layer}).items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()
