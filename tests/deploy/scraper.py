"""A real Prometheus on deploy/prometheus.yaml, which finds its targets in the lab's API server."""

import json
import urllib.error
import urllib.parse
import urllib.request

import yaml

from lab.binaries import find
from lab.process import Process, free_port
from tests.deploy.chart import ROOT


class Prometheus(Process):
    def __init__(self, folder, kubeconfig, namespace, kubelet_token=None):
        """It scrapes the kubelets only if it is given a token for them."""
        config = yaml.safe_load((ROOT / "deploy/prometheus.yaml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(ROOT / "deploy" / name) for name in config["rule_files"]]
        job, kubelets = config["scrape_configs"]
        job["kubernetes_sd_configs"][0] |= {"kubeconfig_file": str(kubeconfig), "namespaces": {"names": [namespace]}}
        kubelets["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(kubeconfig)
        kubelets |= {"authorization": {"credentials": kubelet_token}, "tls_config": {"insecure_skip_verify": True}}
        config["scrape_configs"] = [job, kubelets] if kubelet_token else [job]
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        self.address = f"127.0.0.1:{free_port()}"
        flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/tsdb"]
        super().__init__(
            [find("prometheus"), *flags, f"--web.listen-address={self.address}"], folder / "prometheus.log"
        )

    def query(self, expression):
        """The labels of each series in the answer; none while it is starting."""
        return [series["metric"] for series in self._ask("query", query=expression).get("result", ())]

    def declares(self, metric):
        """Whether a target names that metric, even with no series."""
        return metric in self._ask("metadata", metric=metric)

    def _ask(self, route, **parameters):
        assert self.running, self.log()
        url = f"http://{self.address}/api/v1/{route}?{urllib.parse.urlencode(parameters)}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as reply:
                return json.load(reply)["data"]
        except urllib.error.HTTPError as reply:
            assert reply.code == 503, f"{parameters}: {reply.read().decode()}"
        except urllib.error.URLError:
            pass
        return {}
