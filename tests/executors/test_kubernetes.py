"""What of the Kubernetes executor needs no cluster. The rest is in `tests/in_kubernetes`."""

import json
from pathlib import Path

import pytest
import yaml

from mistral_sched import ConfigError
from mistral_sched.config.settings import load_settings
from mistral_sched.executors.kubernetes.api import Api
from mistral_sched.executors.kubernetes.template import Template

SHIPPED = (Path(__file__).parents[2] / "etc" / "kubernetes" / "pod-template.yaml").read_text()
JOB = "spec: {containers: [{name: job, image: app%s}]%s}"
BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


def manifest(path, data, **options):
    path.write_bytes(data)
    return Template(load_settings(pod_template=str(path), **options)).manifest("n", {}, {}, ["pod"])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("pod.yaml", SHIPPED.replace("\n", "\r\n").encode("utf-8-sig")),
        ("pod.yaml", SHIPPED.encode("utf-16")),
        ("pod.yml", f"---\n{SHIPPED}\n---\n".encode()),
        ("pod.json", json.dumps(yaml.safe_load(SHIPPED), indent="\t").encode("utf-8-sig")),
    ],
    ids=["windows", "utf-16", "markers", "json"],
)
def test_a_template_reads_the_same_however_it_was_saved(tmp_path, name, data):
    assert manifest(tmp_path / name, data) == manifest(tmp_path / "clean", SHIPPED.encode())


def test_the_engines_timeouts_are_passed_on_and_its_password_is_not(tmp_path):
    own = JOB % (", env: [{name: OS_SCHEDULER__KILL_GRACE, value: '9'}]", "")
    pod = manifest(tmp_path / "p", own.encode(), connection="x://u:hush@h", engine_timeout=99)
    env = [(each["name"], each.get("value")) for each in pod["spec"]["containers"][0]["env"]]

    assert ("OS_SCHEDULER__ENGINE_TIMEOUT", "99.0") in env
    assert [value for name, value in env if name.endswith("KILL_GRACE")] == ["9"]
    assert "hush" not in json.dumps(pod)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "one Pod"),
        ("kind: Job", "kind should be Pod"),
        ("spec: [hush", "line 1"),
        ("spec: 1", "spec should be a mapping"),
        ("spec: {containers: [{name: app}]}", "spec.containers .* name job"),
        ("spec: {containers: [{name: job}]}", r"containers\[job\].image"),
        (JOB % (", env: {A: hush}", ""), "env should be a list"),
        (JOB % ("", ", restartPolicy: Always"), "spec.restartPolicy"),
        pytest.param("#" * 2_000_000, "larger than 1 MiB", id="large"),
        pytest.param(BOMB, "larger than 1 MiB", id="aliases"),
        pytest.param("[" * 2000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_template_is_refused_by_file_and_field(tmp_path, text, problem):
    with pytest.raises(ConfigError, match=f"pod.yaml: .*{problem}") as raised:
        manifest(tmp_path / "pod.yaml", text.encode())

    assert "hush" not in str(raised.value).partition("pod.yaml")[2]


@pytest.mark.parametrize("text", [None, "users: [{token: hush"])
def test_a_bad_kubeconfig_is_named_and_not_quoted(tmp_path, text):
    if text:
        (tmp_path / "config").write_text(text)
    with pytest.raises(ConfigError, match=r"/config: .* set \[kubernetes\] kubeconfig") as raised:
        Api(load_settings(kubeconfig=str(tmp_path / "config")))

    assert "token" not in str(raised.value)
