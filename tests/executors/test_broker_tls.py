"""An OpenStack service asks for TLS in `[oslo_messaging_rabbit]`, and not in its URL."""

import pytest
from oslo_config import cfg

from mistral_sched import ConfigError, create_scheduler
from mistral_sched.config.settings import load_settings
from mistral_sched.executors.amqp.urls import parse_transport_url
from tests.support import plain_jobs
from tests.support.waiting import wait_until

FILE = __file__


def conf_with(tmp_path, transport_url, section):
    path = tmp_path / "service.conf"
    path.write_text(
        f"[DEFAULT]\ntransport_url = {transport_url}\n[oslo_messaging_rabbit]\n{section}\n"
    )
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[str(path)])
    return conf


def tls_of(conf):
    settings = load_settings(conf)
    (host,) = parse_transport_url(settings.transport_url, settings.broker_tls)
    return host["ssl"] and {name: value for name, value in host["ssl"].items() if value == FILE}


@pytest.mark.parametrize(
    ("url", "section", "files"),
    [
        ("rabbit://mq/", "ssl = True", []),
        ("rabbit://mq/", f"rabbit_use_ssl = true\nkombu_ssl_ca_certs = {FILE}", ["ca_certs"]),
        (
            "rabbit://mq/",
            f"ssl = 1\nssl_cert_file = {FILE}\nssl_key_file = {FILE}",
            ["certfile", "keyfile"],
        ),
        ("rabbit://mq/", "ssl_ca_file = /no/such/file", None),
        ("rabbit://mq/?ssl=false", "ssl = true", None),
        ("amqps://mq/", f"ssl = false\nssl_ca_file = {FILE}", ["ca_certs"]),
        (f"rabbit://mq/?ssl_ca_file={FILE}", "ssl = false\nssl_ca_file = /none", ["ca_certs"]),
    ],
)
def test_the_section_counts_and_the_url_wins(tmp_path, url, section, files):
    tls = tls_of(conf_with(tmp_path, url, section))
    assert (tls if tls is None else list(tls)) == files


def test_a_variable_or_the_host_may_turn_it_on(tmp_path, monkeypatch):
    conf = conf_with(tmp_path, "rabbit://mq/", "")
    conf.register_opt(cfg.BoolOpt("ssl", default=False), "oslo_messaging_rabbit")
    assert tls_of(conf) is None
    conf.set_override("ssl", True, "oslo_messaging_rabbit")
    assert tls_of(conf) is not None

    monkeypatch.setenv("OS_OSLO_MESSAGING_RABBIT__SSL", "true")
    assert tls_of(conf_with(tmp_path, "rabbit://mq/", "")) is not None


@pytest.mark.parametrize("section", ["ssl = perhaps", "ssl = true\nssl_ca_file = /no/such/file"])
@pytest.mark.parametrize("user", [{"executor": "amqp"}, {"broker_wake_ups": True}])
def test_a_bad_section_is_refused_by_name(tmp_path, section, user):
    conf = conf_with(tmp_path, "rabbit://127.0.0.1:1/", section)
    with pytest.raises(ConfigError, match=r"\[oslo_messaging_rabbit\] ssl"):
        create_scheduler(f"sqlite:///{tmp_path}/jobs.db", conf=conf, **user)


@pytest.mark.slow
@pytest.mark.stores("sqlite")
def test_jobs_go_over_tls_to_a_verified_broker(url, broker, tmp_path):
    server = broker.server
    if not server.certificate.exists():
        pytest.skip("NOT TESTED over TLS: openssl is not installed")

    def make(section, **options):
        conf = conf_with(tmp_path, f"rabbit://guest:guest@localhost:{server.tls_port}/", section)
        options |= {"executor": "amqp", "broker_prefix": broker.prefix}
        return create_scheduler(url, conf=conf, **options)

    with make("ssl = true") as distrustful:
        wait_until(lambda: "certificate verify failed" in str(distrustful.health().problems))
    trust = f"ssl = true\nssl_ca_file = {server.certificate}"
    with make(trust) as engine, make(trust, role="worker"):
        engine.wait(engine.schedule(plain_jobs.job()).id, 60)
