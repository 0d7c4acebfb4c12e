"""The manifests and the systemd unit that we ship follow the manual's production checklist."""

import configparser
from pathlib import Path

import pytest
import yaml

from mistral_sched.config.settings import load_settings
from mistral_sched.executors.kubernetes.template import Template
from tests.support.kubernetes import MockApi

ETC = Path(__file__).parents[2] / "etc"
TEMPLATE = ETC / "kubernetes" / "pod-template.yaml"
DEPLOYMENT = yaml.safe_load((ETC / "kubernetes" / "engines.yaml").read_text())["spec"]
ENGINES, POD = DEPLOYMENT["template"]["spec"], yaml.safe_load(TEMPLATE.read_text())["spec"]
[UPGRADE], [ENGINE] = ENGINES["initContainers"], ENGINES["containers"]
HOUR = 3600


def variables(container):
    return {each["name"]: each.get("value") for each in container["env"]}


@pytest.fixture
def unit():
    parser = configparser.ConfigParser(strict=False, interpolation=None)
    parser.read(ETC / "mistral-sched.service")
    return parser["Service"]


def test_a_stop_waits_for_long_jobs(unit):
    assert ENGINES["terminationGracePeriodSeconds"] >= HOUR
    assert POD["terminationGracePeriodSeconds"] >= HOUR
    assert (int(unit["TimeoutStopSec"]) >= HOUR, unit["KillMode"]) == (True, "mixed")


def test_engines_are_on_two_machines_even_in_a_rollout():
    [spread] = ENGINES["topologySpreadConstraints"]

    assert DEPLOYMENT["replicas"] >= 2
    assert DEPLOYMENT["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert (spread["topologyKey"], spread["maxSkew"]) == ("kubernetes.io/hostname", 1)
    assert spread["labelSelector"] == DEPLOYMENT["selector"]


def test_all_run_one_image_and_take_the_connection_from_a_secret():
    containers = [UPGRADE, ENGINE, *POD["containers"]]

    assert len({each["image"] for each in containers}) == 1
    for container in containers:
        [connection] = (each for each in container["env"] if "CONNECTION" in each["name"])
        assert "secretKeyRef" in connection["valueFrom"]


def test_the_unit_upgrades_the_store_that_its_engine_uses(unit):
    assert unit["ExecStartPre"] == unit["ExecStart"].replace(" engine ", " db upgrade ")


def test_the_upgrade_comes_first_and_then_a_strict_check_passes(cli, monkeypatch, tmp_path):
    with MockApi() as api:
        given = variables(ENGINE) | {
            "OS_DATABASE__CONNECTION": "sqlite:///new.db",
            "OS_KUBERNETES__POD_TEMPLATE": str(TEMPLATE),
            "KUBECONFIG": api.options(tmp_path)["kubeconfig"],
        }
        for name, value in given.items():
            monkeypatch.setenv(name, value or "engine")

        assert cli(*UPGRADE["command"][1:])[0] == 0
        status, output, _ = cli("check", "--strict")

    assert status == 0, output
    assert "pods can be created" in output


def test_allowed_modules_is_set_and_reaches_pods():
    allowed = variables(ENGINE)["OS_SCHEDULER__ALLOWED_MODULES"]
    settings = load_settings(allowed_modules=allowed, pod_template=str(TEMPLATE))
    [job] = Template(settings).manifest("n", {}, {}, [])["spec"]["containers"]

    assert settings.allowed_modules == ("app",)
    assert variables(job)["OS_SCHEDULER__ALLOWED_MODULES"] == allowed
