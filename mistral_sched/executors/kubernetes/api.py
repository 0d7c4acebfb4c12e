"""The few calls that we make to the Kubernetes API, in plain JSON."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import httpx2 as httpx
from lightkube import KubeConfig
from lightkube.config import client_adapter

from mistral_sched.config.settings import Settings
from mistral_sched.errors import ConfigError, SchedulerError

Json = dict[str, Any]

_TIMEOUT = 10.0
_PERMANENT = (400, 401, 403, 404, 413, 422)
_QUOTA = ("exceeded quota", "status unknown for quota")


class ApiError(SchedulerError):
    """`code` is 0 if there was no answer."""

    def __init__(self, message: str, code: int = 0, reason: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason

    @property
    def permanent(self) -> bool:
        """Whether it will last until somebody mends the template or the permissions."""
        return self.code in _PERMANENT and not any(text in str(self) for text in _QUOTA)


class Api:
    """lightkube finds the cluster and logs in. Its models would drop the fields they lack."""

    def __init__(self, settings: Settings) -> None:
        named = settings.kubeconfig or os.environ.get("KUBECONFIG", "").split(os.pathsep)[0]
        try:
            config = (KubeConfig.from_file(named) if named else KubeConfig.from_env()).get()
            assert config is not None
            params = client_adapter.ConnectionParams(timeout=httpx.Timeout(_TIMEOUT))
            self._client = client_adapter.Client(config, params)
        except Exception as error:
            # A parser's message would quote the file, tokens and all.
            plain = isinstance(error, OSError) or type(error).__name__ == "ConfigError"
            raise ConfigError(
                f"cannot use the kubeconfig {named or '~/.kube/config'}: "
                f"{error if plain else 'it is malformed'}; set [kubernetes] kubeconfig, or run "
                "in a pod with a service account"
            ) from None
        self.namespace = settings.namespace or config.namespace
        self._base = f"/api/v1/namespaces/{self.namespace}"

    def create(self, pod: Json, *, dry_run: bool = False) -> Json:
        params = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return self._call("POST", f"{self._base}/pods", params, pod)

    def delete(self, name: str, uid: str) -> None:
        """Only that very pod, and not a later one of its name."""
        try:
            self._call("DELETE", f"{self._base}/pods/{name}", {}, {"preconditions": {"uid": uid}})
        except ApiError as error:
            if error.code not in (404, 409):
                raise

    def list(self, selector: str) -> Json:
        return self._call("GET", f"{self._base}/pods", {"labelSelector": selector})

    def watch(self, selector: str, version: str, seconds: int) -> Iterator[Json]:
        params = {"labelSelector": selector, "resourceVersion": version, "watch": "true"}
        with (
            _translated(),
            self._client.stream(
                "GET",
                f"{self._base}/pods",
                params=params | {"timeoutSeconds": str(seconds)},
                timeout=httpx.Timeout(_TIMEOUT, read=seconds + _TIMEOUT),
            ) as response,
        ):
            _raise_for_status(response)
            yield from map(json.loads, response.iter_lines())

    def last_warning(self, uid: str) -> str | None:
        """Some reasons, such as a volume's missing Secret, are told only in events."""
        with contextlib.suppress(ApiError):
            selector = {"fieldSelector": f"involvedObject.uid={uid},type=Warning"}
            if events := self._call("GET", f"{self._base}/events", selector)["items"]:
                return f"{events[-1].get('reason')}: {events[-1].get('message')}"
        return None

    def may(self, verb: str) -> bool:
        asked = {"namespace": self.namespace, "verb": verb, "resource": "pods"}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        review = self._call("POST", path, {}, {"spec": {"resourceAttributes": asked}})
        return bool(review["status"]["allowed"])

    def close(self) -> None:
        self._client.close()

    def _call(self, method: str, path: str, params: Json, body: Json | None = None) -> Json:
        with _translated():
            response = self._client.request(method, path, params=params, json=body)
            _raise_for_status(response)
            return dict(response.json())


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except ApiError:
        raise
    except Exception as error:  # of the network, of a login plug-in, or of an answer that is cut
        raise ApiError(
            f"the Kubernetes API did not answer: {type(error).__name__}: {error}"
        ) from None


def _raise_for_status(response: httpx.Response) -> None:
    if not response.is_success:
        status: Json = {}
        with contextlib.suppress(ValueError, TypeError):  # a proxy's answer may be anything
            status = dict(json.loads(response.read()))
        code, message = response.status_code, status.get("message", response.reason_phrase)
        raise ApiError(
            f"Kubernetes answered {code}: {message:.500}", code, status.get("reason", "")
        )
