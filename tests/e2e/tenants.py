"""Pods that use the volumes."""

import json

from common.kube.resources import CLAIMS, PODS
from lab import images
from lab.wait import until
from tests.e2e.installation import PATIENCE

# Each prints what it finds, then leaves data and prints what it finds again.
_SURVEY = {
    "Filesystem": "find /volume -mindepth 1 ! -name lost+found | wc -l",
    "Block": "tr -d '\\0' </volume | wc -c",
}
_WRITE = {
    "Filesystem": "mkdir -m 0 /volume/closed; echo secret | tee /volume/closed/file >/volume/.hidden; sync -f /volume"
    "; chown 999 /volume; chmod 700 /volume",
    "Block": "yes secret | head -c $(blockdev --getsize64 /volume) >/volume; sync /volume",
}


class Tenants:
    """Their claims are of the class that is named like the namespace."""

    def __init__(self, lab, namespace):
        self.lab = lab
        self.namespace = namespace

    def claim_spec(self, mode="Filesystem"):
        return {
            "storageClassName": self.namespace,
            "volumeMode": mode,
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Mi"}},
        }

    def pod_spec(self, script, mode="Filesystem"):
        """Runs the script with the volume `data` at /volume."""
        container = {"name": "tenant", "image": images.BASE, "command": ["sh", "-ec", script]}
        if mode == "Block":
            container["volumeDevices"] = [{"name": "data", "devicePath": "/volume"}]
        else:
            container["volumeMounts"] = [{"name": "data", "mountPath": "/volume"}]
        return {"containers": [container], "terminationGracePeriodSeconds": 1, "automountServiceAccountToken": False}

    def arrive(self, name, mode="Filesystem"):
        """A claim, and a pod that fills its volume and exits."""
        self.lab.api.create(CLAIMS, {"metadata": {"name": name}, "spec": self.claim_spec(mode)}, self.namespace)
        spec = self.pod_spec("; ".join([_SURVEY[mode], _WRITE[mode], _SURVEY[mode]]), mode)
        spec |= {"restartPolicy": "Never", "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]}
        self.lab.api.create(PODS, {"metadata": {"name": name}, "spec": spec}, self.namespace)

    def finished(self, name):
        return self.lab.api.get(PODS, name, self.namespace)["status"]["phase"] in ("Succeeded", "Failed")

    def leave(self, name):
        """Waits for the pod to finish, and deletes it and its claim. Gives how much data it found."""
        until(lambda: self.finished(name), f"pod {name} to finish", PATIENCE, pause=0.1)
        output = self.lab.kubectl("logs", name, f"--namespace={self.namespace}")
        assert self.lab.api.get(PODS, name, self.namespace)["status"]["phase"] == "Succeeded", output
        found, left = map(int, output.split())
        assert left > 0, "the pod does not see its own data, so it would not see another's"
        self.lab.api.request("delete", PODS, name, self.namespace)
        self.lab.api.request("delete", CLAIMS, name, self.namespace)
        return found

    def visit(self, name, mode="Filesystem"):
        self.arrive(name, mode)
        return self.leave(name)

    def apply(self, document):
        self.lab.kubectl("apply", "--filename=-", f"--namespace={self.namespace}", stdin=json.dumps(document))
