"""Finding the cluster and logging in, on a mock of the API."""

import datetime
import json
import os
import ssl
import sys
import time
from email.utils import formatdate

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from mistral_sched import ConfigError
from mistral_sched.config.settings import load_settings
from mistral_sched.executors.kubernetes.api import Api, ApiError
from tests.support.kubernetes import MockApi, kubeconfig

V1 = "client.authentication.k8s.io/v1"


@pytest.fixture
def api():
    with MockApi() as api:
        yield api


@pytest.fixture
def connect(tmp_path):
    clients = []

    def connect(cluster=None, user=None, **arguments):
        path = tmp_path / "config"
        if cluster:
            path.write_text(json.dumps(kubeconfig(cluster, user or {})))
        clients.append(Api(load_settings(kubeconfig=str(path) if cluster else None), **arguments))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def old_cluster(tmp_path, monkeypatch):
    """Its certificate is for the name `kubernetes`. Neither that nor its CA has a key id."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name, day = x509.Name.from_rfc4514_string("CN=ca"), datetime.timedelta(days=1)

    def sign(subject, extension):
        builder = x509.CertificateBuilder(name, subject, key.public_key(), 1, now - day, now + day)
        certificate = builder.add_extension(extension, critical=True).sign(key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM)

    (tmp_path / "ca.pem").write_bytes(sign(name, x509.BasicConstraints(True, None)))
    names = x509.SubjectAlternativeName([x509.DNSName("kubernetes")])
    secret = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "api.pem").write_bytes(sign(x509.Name.from_rfc4514_string("CN=a"), names) + secret)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "api.pem")

    def as_on_python_3_13(usual=ssl.create_default_context, **arguments):
        context = usual(**arguments)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_on_python_3_13)
    with MockApi(tls) as api:
        yield {
            "server": api.url,
            "certificate-authority": "ca.pem",
            "tls-server-name": "kubernetes",
        }


def test_a_ca_with_no_key_identifier_is_trusted(connect, old_cluster):
    assert connect(old_cluster).list("a=b")["items"] == []


def test_a_certificate_for_another_name_is_refused(connect, old_cluster):
    with pytest.raises(ConfigError, match=r"not trusted: .*mismatch"):
        connect(old_cluster | {"tls-server-name": "other"}).list("a=b")


def test_a_certificate_from_another_ca_is_refused(connect, old_cluster, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    with pytest.raises(ConfigError, match=r"not trusted: .*certificate-authority"):
        connect(old_cluster).list("a=b")


def plugin(directory, code, **fields):
    script = directory / "login"
    script.write_text(f"#!{sys.executable} -IS\nimport json, os, sys\n{code}")
    script.chmod(0o700)
    return {"exec": {"apiVersion": V1, "command": "./login", "args": ["hush"], **fields}}


@pytest.mark.parametrize("version", [V1, f"{V1}beta1"])
def test_a_plugin_logs_in_and_again_when_its_token_expires(api, connect, tmp_path, version):
    code = f"""
info = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
assert (info["apiVersion"], info["spec"]["cluster"]["server"]) == {(version, api.url)}
print(json.dumps({{"status": {{"token": open(os.environ["FILE"]).read()}}}}))
"""
    env = [{"name": "FILE", "value": str(tmp_path / "token")}]
    user = plugin(tmp_path, code, apiVersion=version, env=env, provideClusterInfo=True)
    client = connect({"server": api.url}, user)
    for api.token in ("first", "second"):
        (tmp_path / "token").write_text(api.token)
        assert client.list("a=b")["items"] == []


@pytest.mark.parametrize(
    ("code", "fields", "cause"),
    [
        ("", {"command": "./absent"}, "absent is not installed"),
        ("", {"apiVersion": "v9"}, "has apiVersion v9"),
        ("", {"interactiveMode": "Always"}, "needs a terminal"),
        ("print('hush'); sys.exit('Sign in first')", {}, "exited with 1: Sign in first"),
        ("print('hush')", {}, "no ExecCredential"),
        ("""print('{"status": {"clientKeyData": "hush"}}')""", {}, "client certificate"),
    ],
)
def test_a_plugin_that_cannot_log_in_is_named(api, connect, tmp_path, code, fields, cause):
    with pytest.raises(ConfigError, match=f"plug-in .*{cause}") as raised:
        connect({"server": api.url}, plugin(tmp_path, code, **fields)).list("a=b")

    assert "hush" not in str(raised.value)


def test_the_files_of_kubeconfig_are_merged(api, connect, tmp_path, monkeypatch):
    api.token = "right"
    whole = kubeconfig({"server": api.url}, {"tokenFile": "token"})
    files = {
        "empty": None,
        "a": {part: whole[part] for part in ("current-context", "clusters")},
        "sub/b": {part: whole[part] for part in ("contexts", "users")},
        "c": kubeconfig({}, {"token": "wrong"}) | {"current-context": "other"},
    }
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/token").write_text("right")
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    paths = ["", *(str(tmp_path / name) for name in ("absent", *files))]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(paths))
    client = connect()

    assert (client.namespace, client.list("a=b")["items"]) == ("n", [])

    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(paths[:4]))
    with pytest.raises(ConfigError, match="has no context called 'it'"):
        connect()


@pytest.mark.parametrize(
    ("header", "least", "most"),
    [("7", 7, 7), ("date", 40, 100), ("1e99", 600, 600), ("soon", 0, 0), ("-1", 0, 0)],
)
def test_retry_after_is_a_number_or_a_date(api, connect, header, least, most):
    date = formatdate(time.time() + 100, usegmt=True)
    api.refusals["LIST"] = 429, {"Retry-After": header.replace("date", date)}
    client = connect({"server": api.url}, now=lambda: 0)
    for _ in range(2):
        with pytest.raises(ApiError, match="429: not now"):
            client.list("a=b")

    assert least <= max(client.retry_at("POST"), 0) <= most
    assert len(api.requests) == (1 if least else 2)
