"""The few calls that we make to the Kubernetes API, in plain JSON."""

from __future__ import annotations

import contextlib
import json
import math
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import NamedTuple

import httpx2 as httpx
import lightkube

from mistral_sched.config.settings import Settings
from mistral_sched.errors import ConfigError, SchedulerError
from mistral_sched.executors.kubernetes.kubeconfig import Json as Json
from mistral_sched.executors.kubernetes.kubeconfig import connect
from mistral_sched.loop import Backoff

_TIMEOUT = 10.0
_MAX_RETRY_AFTER = 600.0
_HEAD_START = 1.0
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


class LoginError(ApiError, ConfigError):
    """No request was sent, because of the kubeconfig's credentials or its CA."""

    @property
    def permanent(self) -> bool:
        return True


class Retries:
    """When one kind of call may be tried again. A full quota must not hold up the deletes."""

    def __init__(self, first: float = 0.2, longest: float = 5.0) -> None:
        self.error: ApiError | None = None
        self.retry_at = -math.inf
        self._backoff = Backoff(first, longest)

    @property
    def troubled(self) -> bool:
        return self.error is not None and (self.error.permanent or self._backoff.at_longest)

    def fail(self, error: ApiError, now: float, at_least: float = 0) -> None:
        """Failures that come together double the wait only once."""
        self.error = error
        if now >= self.retry_at:
            self.retry_at = now + self._backoff.fail(at_least)

    def succeed(self) -> None:
        self.error = None
        self._backoff.reset()


class _Refusal(NamedTuple):
    """The last answer that had a `Retry-After`."""

    until: float
    method: str
    message: str
    code: int


class Api:
    """Not lightkube's own client, whose models would drop the fields they lack."""

    def __init__(self, settings: Settings, now: Callable[[], float] = time.monotonic) -> None:
        self._client, namespace = connect(settings.kubeconfig, _TIMEOUT)
        self._now = now
        self._refusal = _Refusal(-math.inf, "", "", 0)
        self.namespace = settings.namespace or namespace
        self._base = f"/api/v1/namespaces/{self.namespace}"

    def retry_at(self, method: str) -> float:
        """When a `Retry-After`, which holds back every call, is over.

        Other methods get a head start, or one that is always refused would keep them out.
        """
        return self._refusal.until + (_HEAD_START if method == self._refusal.method else 0)

    def create(self, pod: Json, *, dry_run: bool = False) -> Json:
        params = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return self._call("POST", f"{self._base}/pods", params, pod)

    def delete(self, name: str, uid: str, grace: int | None = None) -> None:
        """Only that very pod, and not a later one of its name. `grace` replaces the pod's own."""
        options = {"preconditions": {"uid": uid}, "gracePeriodSeconds": grace}
        try:
            self._call("DELETE", f"{self._base}/pods/{name}", {}, options)
        except ApiError as error:
            if error.code not in (404, 409):
                raise

    def list(self, selector: str) -> Json:
        return self._call("GET", f"{self._base}/pods", {"labelSelector": selector})

    def watch(
        self, selector: str, version: str, seconds: int, on_open: Callable[[socket.socket], None]
    ) -> Iterator[Json]:
        """Another thread can end the watch by shutting down the socket that `on_open` is given."""
        params = {"labelSelector": selector, "resourceVersion": version, "watch": "true"}
        with (
            self._request(),
            self._client.stream(
                "GET",
                f"{self._base}/pods",
                params=params | {"timeoutSeconds": str(seconds)},
                headers={"Connection": "close"},
                timeout=httpx.Timeout(_TIMEOUT, read=seconds + _TIMEOUT),
            ) as response,
        ):
            self._raise_for_status(response)
            on_open(response.extensions["network_stream"].get_extra_info("socket"))
            for event in map(json.loads, response.iter_lines()):
                if event["type"] == "ERROR":
                    raise self._error("GET", event["object"], None)
                yield event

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
        with self._request():
            response = self._client.request(method, path, params=params, json=body)
            self._raise_for_status(response)
            return dict(response.json())

    @contextlib.contextmanager
    def _request(self) -> Iterator[None]:
        if self._now() < (refusal := self._refusal).until:
            raise ApiError(refusal.message, refusal.code)
        try:
            yield
        except ApiError:
            raise
        except (ConfigError, lightkube.ConfigError) as error:
            raise LoginError(f"cannot log in to Kubernetes: {error}") from None
        except Exception as error:  # of the network, or of an answer that is cut
            if problem := _certificate_problem(error):
                raise LoginError(
                    f"the Kubernetes API's certificate is not trusted: {problem}; check the "
                    "kubeconfig's server and certificate-authority"
                ) from None
            raise ApiError(
                f"the Kubernetes API did not answer: {type(error).__name__}: {error}"
            ) from None

    def _raise_for_status(self, response: httpx.Response) -> None:
        if not response.is_success:
            status: Json = {"message": response.reason_phrase}
            with contextlib.suppress(ValueError, TypeError):  # a proxy's answer may be anything
                status |= json.loads(response.read())
            status["code"] = response.status_code
            raise self._error(response.request.method, status, response.headers.get("Retry-After"))

    def _error(self, method: str, status: Json, retry_after: str | None) -> ApiError:
        """Read a `Status`, and hold back further calls for as long as it asks."""
        code, details = status.get("code", 0), status.get("details")
        message = f"Kubernetes answered {code}: {status.get('message')!s:.500}"
        if retry_after is None and isinstance(details, dict):
            retry_after = details.get("retryAfterSeconds")
        if (wait := _seconds(str(retry_after))) > 0:
            until = self._now() + min(wait, _MAX_RETRY_AFTER)
            self._refusal = max(self._refusal, _Refusal(until, method, message, code))
        return ApiError(message, code, status.get("reason", ""))


def _seconds(retry_after: str) -> float:
    """The header is a number or a date. Anything else asks for no wait."""
    with contextlib.suppress(ValueError):
        return float(retry_after)
    with contextlib.suppress(ValueError, OverflowError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0


def _certificate_problem(error: BaseException | None) -> str | None:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return str(error) if error else None
