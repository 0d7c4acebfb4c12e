"""One deployment: a namespace, its account, a template, and a proxy before the API."""

import contextlib
import json
import secrets

from tests.in_kubernetes.admin import Admin
from tests.in_kubernetes.api_proxy import ApiProxy
from tests.support.waiting import wait_until


class Site(contextlib.ExitStack):
    def __init__(self, store_url, directory):
        super().__init__()
        self.admin = admin = Admin(f"test-{secrets.token_hex(4)}")
        token = admin.set_up(store_url)
        self.callback(admin.call, "DELETE", "pods", {"gracePeriodSeconds": 1})
        self.proxy = self.enter_context(ApiProxy(admin))
        self.template = admin.template(directory)
        self.spec = self.template["spec"]
        self.container = self.spec["containers"][0]
        self._directory = directory
        config = admin.kubeconfig({"server": self.proxy.url}, token, admin.namespace)
        (directory / "kubeconfig").write_text(config)

    def options(self):
        """For an engine, with the template as it is now."""
        (self._directory / "pod.json").write_text(json.dumps(self.template))
        return {
            "executor": "kubernetes",
            "pod_template": str(self._directory / "pod.json"),
            "kubeconfig": str(self._directory / "kubeconfig"),
        }

    def wait_for_pod(self):
        return wait_until(lambda: next(iter(self.admin.pods()), None), 60, "a pod")

    def wait_for_no_pods(self):
        wait_until(lambda: not self.admin.pods(), 90, lambda: str(self.admin.pods()))
