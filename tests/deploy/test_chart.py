"""What the chart renders, with no cluster."""

import json
import re
import subprocess
import tomllib

import pytest
import yaml

from agent.config.load import load
from cleanup_controller.observe.machines import KINDS
from tests.deploy.chart import ALERTS, CHART, CLEANUP, EXAMPLES, ROOT, RULES, Refused, render, run, template

FAST = {"name": "fast", "hostDir": "/mnt/fast"}
RESTRICTED = {"nodeRestriction": {"enabled": True}}
USUAL_POLICIES = {"persistentvolumes", "localdrives", "nodes", "leases", "events", "jobs"}
SELECTED = FAST | {"deviceSelector": {"models": ["NVMe"]}}


def host_paths(objects):
    """From each mount in the agent's container to its source on the host."""
    sources = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in objects.pod()["spec"]["volumes"]}
    return {mount["mountPath"]: sources[mount["name"]] for mount in objects.container()["volumeMounts"]}


def environment(objects):
    return {variable["name"]: variable.get("value") for variable in objects.container()["env"]}


def permissions(objects, kind):
    rules = [rule for role in objects.of(kind) for rule in role["rules"]]
    return {f"{verb} {resource}" for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}


def test_lints_and_has_the_packages_version():
    run("helm", "lint", "--strict", CHART)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (version, version)
    objects = render({"registry": "localhost:5000/team", "cleanup": CLEANUP})
    assert objects.container()["image"] == f"localhost:5000/team/local-volume-provisioner:v{version}"
    assert objects.container("Deployment")["image"] == f"localhost:5000/team/local-volume-node-cleanup:v{version}"


def test_plain_manifests_are_in_step():
    result = subprocess.run([ROOT / "hack/manifests.sh", "--check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_value_is_documented():
    """The chart's page leaves a class's settings to the agent's pages, and the controller's to its own."""
    pages = "chart", "configuration", "disks", "prepare", "cleanup"
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages)
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))

    def keys(schema):
        for key, value in schema.items():
            if isinstance(value, dict):
                yield from value if key == "properties" else ()
                yield from keys(value)

    assert set(keys(json.loads((CHART / "values.schema.json").read_text()))) - words == set()


@pytest.mark.parametrize(
    ("release", "values", "name", "label"),
    [
        ("r", {}, "r-local-static-provisioner", "local-static-provisioner"),
        ("my-local-static-provisioner", {}, "my-local-static-provisioner", "local-static-provisioner"),
        ("r", {"nameOverride": "disks"}, "r-disks", "disks"),
        ("r", {"fullnameOverride": "disks"}, "disks", "local-static-provisioner"),
        ("r" * 49, {}, "r" * 49 + "-local-static", "local-static-provisioner"),
    ],
)
def test_keeps_upstreams_name_and_selector(release, values, name, label):
    objects = render(values | {"cleanup": CLEANUP}, release=release)
    agent = objects.one("DaemonSet")
    selector = {"app.kubernetes.io/name": label, "app.kubernetes.io/instance": release}
    assert (agent["metadata"]["name"], agent["spec"]["selector"]) == (name, {"matchLabels": selector})
    assert not selector.items() <= objects.pod("Deployment")["metadata"]["labels"].items()
    assert len(objects.one("Deployment")["metadata"]["name"]) <= 63


def test_defaults():
    objects = render()
    kinds = "ClusterRole ClusterRoleBinding ConfigMap DaemonSet Role RoleBinding ServiceAccount"
    policies = ["ValidatingAdmissionPolicy"] * 6 + ["ValidatingAdmissionPolicyBinding"] * 6
    assert sorted(item["kind"] for item in objects) == kinds.split() + policies
    assert host_paths(objects) == {
        "/etc/provisioner/config": None,
        "/var/lib/local-volume-provisioner": "/var/lib/local-volume-provisioner/ns/r",
        "/dev": "/dev",
        "/mnt/fast-disks": "/mnt/fast-disks",
    }
    container = objects.container()
    assert container["volumeMounts"][-1]["mountPropagation"] == "HostToContainer"
    routes = [container[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "liveness", "readiness")]
    assert routes == ["/healthz", "/healthz", "/ready"]
    assert container["resources"]["requests"].keys() == {"cpu", "memory"}
    assert render({"cleanup": CLEANUP}).one("Deployment")["spec"]["replicas"] == 2


def test_upstreams_pod_values_arrive():
    as_given = {
        "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]}},
        "hostPID": True,
        "imagePullSecrets": [{"name": "one"}, {"name": "two"}],
        "initContainers": [{"name": "format", "volumeMounts": [{"name": "fast", "mountPath": "/disks"}]}],
        "priorityClassName": "high",
    }
    objects = render(
        as_given
        | {
            "classes": [FAST],
            "image": "localhost/agent:{{ .Release.Name }}",
            "imagePullPolicy": "Always",
            "kubeConfigEnv": "/extra/config",
            "additionalVolumes": [{"name": "extra", "hostPath": {"path": "/etc/extra"}}],
            "additionalVolumeMounts": [{"name": "extra", "mountPath": "/extra"}],
            "nodeSelector": {"disks": True},
            "tolerations": [{"key": "storage"}],
            "podLabels": {"team": 1000000, "app.kubernetes.io/name": "not-the-selector"},
            "podAnnotations": {"prometheus.io/scrape": "false"},
            "securityContext": {"runAsUser": 0},
            "livenessProbe": {"tcpSocket": {"port": "metrics"}},
            "readinessProbe": {},
            "startupProbe": None,
            "serviceAccount": {"create": False, "name": "mine"},
            "rbac": {"extraRules": [{"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]}]},
            "enableWindows": False,
            "nodeSelectorWindows": {},
        }
    )
    pod, container = objects.pod(), objects.container()
    assert {key: pod["spec"][key] for key in as_given} == as_given
    assert {"name": "fast", "hostPath": {"path": "/mnt/fast"}} in pod["spec"]["volumes"]
    assert host_paths(objects)["/extra"] == "/etc/extra"
    assert pod["spec"]["nodeSelector"] == {"kubernetes.io/os": "linux", "disks": "true"}
    assert {"key": "storage"} in pod["spec"]["tolerations"]
    assert pod["metadata"]["labels"]["team"] == "1000000"
    assert pod["metadata"]["labels"]["app.kubernetes.io/name"] == "local-static-provisioner"
    assert pod["metadata"]["annotations"]["prometheus.io/scrape"] == "false"
    assert container["securityContext"] == {"privileged": True, "runAsUser": 0}
    assert container["livenessProbe"].keys() & {"tcpSocket", "httpGet"} == {"tcpSocket"}
    assert "httpGet" in container["readinessProbe"] and "startupProbe" not in container
    assert environment(objects) == {
        "MY_NODE_NAME": None,
        "MY_NAMESPACE": None,
        "JOB_CONTAINER_IMAGE": "localhost/agent:r",
        "JOB_SERVICE_ACCOUNT": "mine",
        "JOB_STATE_HOST_DIR": host_paths(objects)["/var/lib/local-volume-provisioner"],
        "JOB_IMAGE_PULL_POLICY": "Always",
        "JOB_IMAGE_PULL_SECRETS": "one,two",
        "KUBECONFIG": "/extra/config",
    }
    assert not objects.of("ServiceAccount")
    assert objects.one("ClusterRoleBinding")["subjects"][0]["name"] == "mine"
    assert "get secrets" in permissions(objects, "ClusterRole")


def test_config_keeps_text_as_text():
    settings = {"hostDir": "/mnt/a: b #c", "namePattern": "*", "verifyDiskIdentity": False, "deviceSelector": {}}
    given = {"blockCleanerCommand": ["/bin/wipe", 2, "{{ x }}"], "labels": {"a": True}, "fsType": "", "selector": None}
    values = {
        "classes": [{"name": "no", "storageClass": True} | settings | given],
        "labelsForPV": {"size": 4000000, "on": "yes"},
        "nodeLabels": ["topology.kubernetes.io/zone"],
        "useJobForCleaning": True,
        "tolerations": [{"key": "a"}],
        "jobTolerations": [{"key": "b"}],
        "removeNodeNotReadyTaint": True,
        "provisionerNotReadyNodeTaintKey": "c",
        "minResyncPeriod": "1h",
    }
    written = {"blockCleanerCommand": ["/bin/wipe", "2", "{{ x }}"], "labels": {"a": "true"}}
    assert render(values).config() == {
        "storageClassMap": {"no": settings | written | {"mountDir": "/mnt/a: b #c"}},
        "labelsForPV": {"size": "4000000", "on": "yes"},
        "nodeLabelsForPV": ["topology.kubernetes.io/zone"],
        "useJobForCleaning": True,
        "jobTolerations": [{"key": "a"}, {"key": "c", "operator": "Exists"}, {"key": "b"}],
        "removeNodeNotReadyTaint": True,
        "provisionerNotReadyNodeTaintKey": "c",
        "minResyncPeriod": "1h",
    }


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({}, {}),
        ({"stripe": True, "minDrives": 2, "slices": 4}, {"stripe": True, "min_drives": 2, "slices": 4}),
        ({"sliceSize": "500Gi", "encrypt": True}, {"slice_size": 500 << 30, "encrypt": True}),
        ({"sliceSize": 500 << 30}, {"slice_size": 500 << 30}),
    ],
)
def test_prepare_reaches_the_agent(written, expected):
    data = render({"classes": [SELECTED | {"prepare": written}]}).one("ConfigMap")["data"]
    loaded = load({key: text.encode() for key, text in data.items()})
    assert loaded.config.classes["fast"].prepare.model_dump(exclude_defaults=True) == expected


def test_a_class_with_several_folders_a_top_folder_and_a_wipe_rate():
    more = [
        {"hostDir": "/mnt/slow", "mountDir": "/slow", "labels": {"tier": 2}, "deviceSelector": {"rotational": True}}
    ]
    top = {"owner": 1000650000, "mode": "0770"}
    settings = FAST | {"moreFolders": more, "topFolder": top, "storageClass": {"allowVolumeExpansion": True}}
    objects = render({"classes": [settings | {"wipeRate": "200Mi"}]})
    assert {"/mnt/fast": "/mnt/fast", "/slow": "/mnt/slow"}.items() <= host_paths(objects).items()
    assert objects.one("StorageClass")["allowVolumeExpansion"] is True
    loaded = load({key: text.encode() for key, text in objects.one("ConfigMap")["data"].items()})
    assert loaded.config.classes["fast"].wipe_rate == 200 << 20
    own, slow = loaded.config.classes["fast"].sources
    assert (own.top_folder.owner, own.top_folder.mode, slow.folder, slow.labels) == (
        1000650000,
        0o770,
        "/slow",
        {"tier": "2"},
    )
    with pytest.raises(Refused, match="mode"):  # Helm would read it as octal, and write it as decimal
        render({"classes": [FAST | {"topFolder": {"mode": 0o770}}]})


def test_storage_classes():
    zones = [{"matchLabelExpressions": [{"key": "zone", "values": ["r"]}]}]
    templated = yaml.safe_dump(zones).replace("- r", "- {{ .Release.Name }}")
    own = {"reclaimPolicy": "Retain", "isDefaultClass": True, "provisioner": "example.com/disks"}
    own["mountOptions"] = ["noatime", "commit=60"]
    classes = [
        FAST | {"name": "a", "storageClass": True, "allowedTopologies": zones},
        FAST | {"name": "b", "storageClass": own, "allowedTopologies": templated},
        FAST | {"name": "made-elsewhere"},
        FAST | {"name": "c" * 29, "storageClass": {"scaleUp": True}, "allowedTopologies": templated * 2},
        FAST | {"name": "c" * 30, "storageClass": {"scaleUp": True, "scaleUpMaxSize": 2 * 10**12}},
    ]
    objects = render({"classes": classes})
    plain, custom, *scaling = objects.of("StorageClass")
    drivers = [driver["metadata"]["name"] for driver in objects.of("CSIDriver")]
    assert [made["provisioner"] for made in scaling] == drivers
    assert len(set(drivers)) == 2 and max(map(len, drivers)) == 63
    assert [capacity["capacity"] for capacity in objects.of("CSIStorageCapacity")] == ["1Pi", "2000000000000"]
    keys = [[rule["key"] for rule in term["matchLabelExpressions"]] for term in scaling[0]["allowedTopologies"]]
    assert keys == [["zone", "cluster-autoscaler.kubernetes.io/template-node"]] * 2
    assert (plain["provisioner"], plain["reclaimPolicy"]) == ("kubernetes.io/no-provisioner", "Delete")
    assert (custom["provisioner"], custom["reclaimPolicy"]) == ("example.com/disks", "Retain")
    assert (plain.get("mountOptions"), custom["mountOptions"]) == (None, own["mountOptions"])
    assert "annotations" not in plain["metadata"]
    assert custom["metadata"]["annotations"] == {"storageclass.kubernetes.io/is-default-class": "true"}
    for made in (plain, custom):
        assert (made["volumeBindingMode"], made["allowedTopologies"]) == ("WaitForFirstConsumer", zones)


def test_each_permission_comes_with_its_feature():
    plain = render()

    def gained(values, kind="ClusterRole", over=plain):
        return permissions(render(values), kind) - permissions(over, kind)

    writes = {grant for grant in permissions(plain, "ClusterRole") if not grant.startswith(("get", "list", "watch"))}
    own = {f"{verb} {kind}" for verb in ("create", "patch", "delete") for kind in ("persistentvolumes", "localdrives")}
    assert writes == {"create events", "patch localdrives/status", "obey noderestrictions", *own}
    assert permissions(plain, "Role") == {"get leases", "create leases", "update leases"}
    assert gained({"removeNodeNotReadyTaint": True}) == {"patch nodes"}
    assert gained({"useJobForCleaning": True}) == set()
    for_jobs = gained({"useJobForCleaning": True}, "Role")
    assert {grant for grant in for_jobs if not grant.endswith(" jobs")} == {"list pods", "list events"} < for_jobs
    cleaning = render({"cleanup": CLEANUP | {"replaceDeadAfter": "0m0s"}})
    assert "delete persistentvolumeclaims" in permissions(cleaning, "ClusterRole")
    stuck = CLEANUP | {"deleteStuckPods": True}
    pods = gained({"cleanup": stuck}, over=cleaning)
    assert pods == {"list pods", "delete pods"}
    dead = CLEANUP | {"replaceDeadAfter": "30m"}
    assert gained({"cleanup": dead}, over=cleaning) == pods | {"list statefulsets", "list leases"}
    assert not any("delete" in grant for grant in gained({"cleanup": stuck | dead | {"dryRun": True}}))
    assert not any("Role" in item["kind"] for item in render({"rbac": {"create": False}, "cleanup": CLEANUP}))


def test_the_controller_may_watch_each_kind_of_machine_that_it_knows():
    rules = render({"cleanup": CLEANUP}).of("ClusterRole")[1]["rules"]
    watchable = [rule for rule in rules if {"list", "watch"} <= set(rule["verbs"])]
    for kind in KINDS:
        assert any(kind.group in rule["apiGroups"] and kind.plural in rule["resources"] for rule in watchable), kind


def test_two_releases_share_nothing():
    values = {"cleanup": CLEANUP, "serviceMonitor": {"enabled": True}, "prometheusRule": {"enabled": True}} | RESTRICTED

    def owned(release):
        objects = render(values, release=release)
        leases = {objects.container(kind)["args"][0] for kind in ("DaemonSet", "Deployment")}
        assert len(leases) == 2 and all(flag.startswith("--leader-elect-resource-name=") for flag in leases)
        state = host_paths(objects)["/var/lib/local-volume-provisioner"]
        return {state, *leases, *((item["kind"], item["metadata"]["name"]) for item in objects)}

    assert owned("one") & owned("two") == set()


def policies(objects):
    return {item["metadata"]["name"].rpartition("-")[2] for item in objects.of("ValidatingAdmissionPolicy")}


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_examples_restrict_agents(example):
    assert policies(render(EXAMPLES[example], "--kube-version=1.30.0-eks-1")) == USUAL_POLICIES


@pytest.mark.parametrize("cluster", ["--kube-version=1.29.9", "--api-versions=apps/v1/DaemonSet"])
def test_a_cluster_without_policies_gets_none_and_is_refused_only_if_they_are_required(cluster):
    output = template({}, cluster)
    assert "kind: ValidatingAdmissionPolicy" not in output and "kind: DaemonSet" in output
    assert re.search(r"node restriction is off, because .* from 1\.30", output)
    with pytest.raises(Refused, match=r"Kubernetes 1\.30"):
        render(RESTRICTED, cluster)


def test_the_recovery_key_brings_its_permissions_and_its_policy():
    def rendered(*prepares):
        more = [SELECTED | {"name": f"c{number}", "prepare": prepare} for number, prepare in enumerate(prepares)]
        return render({"classes": [FAST, *more]})

    declined = {"encrypt": True, "recoveryKey": False}
    without, objects = rendered({"recoveryKey": True}, declined, None), rendered(declined, {"encrypt": True})
    assert without.config()["storageClassMap"]["c1"]["prepare"] == declined
    assert permissions(objects, "Role") - permissions(without, "Role") == {"create secrets", "get secrets"}
    assert permissions(objects, "ClusterRole") == permissions(without, "ClusterRole")
    assert policies(objects) - policies(without) == {"secrets"}
    assert not objects.of("Secret")


@pytest.mark.parametrize("dev", [True, False])
def test_a_class_in_dev_is_mounted_once(dev):
    objects = render({"classes": [FAST | {"hostDir": "/dev/"}], "mountDevVolume": dev})
    assert [mount["mountPath"] for mount in objects.container()["volumeMounts"]].count("/dev") == 1
    assert host_paths(objects)["/dev"] == "/dev"


def test_a_registry_of_any_name_is_accepted():
    assert render({"registry": "localhost/sig-storage"}).container()["image"].startswith("localhost/sig-storage/")


def test_values_in_the_old_layout_are_all_told_their_new_place():
    values = {
        "common": {"rbac": {"create": True, "pspEnabled": False}, "namespace": "a", "useJobForCleaning": True},
        "daemonset": {"name": "a", "image": "a", "serviceAccount": "a", "tolerations": []},
        "rbac": {"pspEnabled": False},
        "prometheus": {"operator": {"enabled": True}},
        "additionalHostPathVolumes": {"a": "/a"},
        "classes": [FAST | {"reclaimPolicy": "Retain"}],
    }
    with pytest.raises(Refused) as raised:
        render(values)
    for line in (
        "common.rbac.create: move it to rbac.create",
        "common.rbac.pspEnabled: remove it",
        "common.namespace: remove it, and pass --namespace",
        "common.useJobForCleaning: move it to the top level",
        "daemonset.name: use fullnameOverride",
        "daemonset.image: remove it, and set registry",
        "daemonset.serviceAccount: move it to serviceAccount.name",
        "daemonset.tolerations: move it to the top level",
        "rbac.pspEnabled: remove it",
        "prometheus.operator: use serviceMonitor",
        "additionalHostPathVolumes: use additionalVolumes",
        'class "fast": reclaimPolicy: move it to storageClass.reclaimPolicy',
    ):
        assert f"\n{line}" in str(raised.value)


def test_the_documented_parent_chart_renders_the_same_objects(tmp_path):
    [text] = re.findall(r"```yaml\n(apiVersion: v2.*?)```", (ROOT / "docs/chart.md").read_text(), re.DOTALL)
    (tmp_path / "local-volume-provisioner").symlink_to(ROOT)
    (parent := tmp_path / "parent").mkdir()
    (parent / "Chart.yaml").write_text(text)
    run("helm", "dependency", "update", "--skip-refresh", parent)
    values = {"global": {"a": "b"}, "local-volume-provisioner": EXAMPLES["eks"] | {"enabled": True}}
    output = run("helm", "template", "r", parent, "--namespace=ns", "--values=-", text=json.dumps(values))
    assert list(filter(None, yaml.safe_load_all(output))) == render(EXAMPLES["eks"])


def test_the_unprivileged_profile():
    objects = render(EXAMPLES["unprivileged"])
    context = objects.container()["securityContext"]
    assert (context["privileged"], context["allowPrivilegeEscalation"]) == (False, False)
    assert context["capabilities"]["drop"] == ["ALL"] and "SYS_ADMIN" not in context["capabilities"]["add"]
    assert "/dev" not in host_paths(objects).values()


def test_monitoring_objects():
    values = {
        "cleanup": CLEANUP,
        "serviceMonitor": {
            "enabled": True,
            "namespace": "monitoring",
            "additionalLabels": {"release": "prometheus"},
            "relabelings": [{"targetLabel": "site", "replacement": "a"}],
        },
        "prometheusRule": {"enabled": True, "disabledAlerts": ["LocalVolumeHeld"]},
        "grafanaDashboard": {"enabled": True},
    }
    objects = render(values)
    pods = [objects.pod(kind)["metadata"]["labels"] for kind in ("DaemonSet", "Deployment")]
    for pod, service, monitor in zip(pods, objects.of("Service"), objects.of("ServiceMonitor"), strict=True):
        assert [other for other in pods if service["spec"]["selector"].items() <= other.items()] == [pod]
        assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        assert monitor["spec"]["namespaceSelector"] == {"matchNames": ["ns"]}
        assert monitor["metadata"]["namespace"] == "monitoring"
        assert monitor["metadata"]["labels"]["release"] == "prometheus"
        [endpoint] = monitor["spec"]["endpoints"]
        assert endpoint["port"] == service["spec"]["ports"][0]["name"]
        assert [step["targetLabel"] for step in endpoint["relabelings"]] == ["node", "site"]
        copied = {re.sub(r"\W", "_", label) for label in monitor["spec"]["podTargetLabels"] if label in pod}
        assert copied == set(re.findall(r"app_kubernetes_io_\w+", ALERTS.read_text()))
    shipped = [rule for group in objects.one("PrometheusRule")["spec"]["groups"] for rule in group["rules"]]
    assert shipped == [rule for rule in RULES if rule["alert"] != "LocalVolumeHeld"]
    [dashboard] = [item for item in objects if "grafana_dashboard" in item["metadata"]["labels"]]
    assert dashboard["data"]["local-volumes.json"].strip() == (CHART / "files/dashboard.json").read_text().strip()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"enableWindows": True}, "Linux only"),
        ({"nodeRestriction": {"enabled": "false"}}, "enabled"),
        ({"useAlphaAPI": True}, "before 1.10"),
        ({"useJobForCleanning": True}, "useJobForCleanning"),
        ({"classes": [FAST | {"blockCleanerComand": ["/scripts/shred.sh"]}]}, "blockCleanerComand"),
        ({"classes": [FAST | {"volumeMode": "Raw"}]}, "volumeMode"),
        ({"classes": [FAST | {"hostDir": "mnt"}]}, "hostDir"),
        ({"classes": [FAST | {"storageClass": {"scaleUp": True, "provisioner": "a"}}]}, "names the provisioner itself"),
        ({"classes": [FAST | {"storageClass": {"scaleUpMaxSize": "1Ti"}}]}, "set storageClass.scaleUp"),
        ({"classes": [FAST | {"storageClass": True, "allowedTopologies": "- a: ["}]}, "allowedTopologies is not YAML"),
        *[({"classes": [FAST | {"wipeRate": rate}]}, "wipeRate") for rate in (200, "200MB/s")],
        ({"classes": [SELECTED | {"prepar": {"encrypt": True}}]}, "prepar"),
        ({"classes": [SELECTED | {"prepare": {"encrpyt": True}}]}, "encrpyt"),
        ({"classes": [SELECTED | {"prepare": {"encrypt": None}}]}, "encrypt"),
        ({"classes": [SELECTED | {"prepare": {"sliceSize": 500}}]}, "sliceSize"),
        ({"classes": [SELECTED | {"prepare": {"slices": 2, "sliceSize": "1Gi"}}]}, "both slices and sliceSize"),
        ({"classes": [SELECTED | {"prepare": {"minDrives": 2}}]}, "only to a stripe"),
        ({"classes": [SELECTED | {"prepare": {}}], "mountDevVolume": False}, "set mountDevVolume to true"),
        ({"classes": [FAST | {"prepare": {}}]}, "that a deviceSelector takes"),
        ({"classes": [FAST, FAST]}, "listed twice"),
        ({"classes": [FAST, {"name": "b", "hostDir": "/b", "mountDir": "/mnt/fast/"}]}, "its own mountDir"),
        ({"classes": [FAST], "stateDir": "/mnt/fast/state"}, "a wipe could reach it"),
        ({"stateDir": "state"}, "not an absolute path"),
        ({"privileged": False, "classes": [FAST | {"volumeMode": "Block"}]}, "serves devices"),
        ({"securityContext": {"privileged": False}, "classes": [FAST | {"deviceSelector": {}}]}, "serves devices"),
        ({"privileged": False, "useJobForCleaning": True}, "Jobs wipe devices"),
        ({"removeNodeNotReadyTaint": True, "provisionerNotReadyNodeTaintKey": ""}, "no taint is named"),
        ({"cleanup": {"enabled": True}}, "storageClassNames is empty"),
        ({"cleanup": CLEANUP | {"serviceAccount": {"create": False}}}, "name the account"),
        ({"cleanup": CLEANUP | {"pvcDeletionDelay": "60"}}, "pvcDeletionDelay"),
        (RESTRICTED | {"extraArgs": ["--leader-elect-resource-namespace=a"]}, "only the Lease that the chart names"),
        (RESTRICTED | {"serviceAccount": {"name": "a"}, "cleanup": CLEANUP | {"serviceAccount": {"name": "a"}}}, "own"),
        ({"classes": [FAST | {"mountDir": "/dev/"}]}, "over the node's /dev"),
        *[
            ({"classes": [FAST | {"mountDir": folder}]}, "over the agent's own")
            for folder in ("/", "/var/lib", "/etc/provisioner/config/")
        ],
        *[
            ({"additionalVolumeMounts": [{"name": "a", "mountPath": path}]}, "already mounted")
            for path in ("/dev/", "/mnt/fast-disks")
        ],
        *[
            ({"image": f"localhost/{image}"}, "remove image from your values, and set registry")
            for image in (
                "sig-storage/local-volume-provisioner:v{{ .Chart.AppVersion }}",
                "external_storage/local-volume-provisioner:latest",
                "mirror/local-volume-provisioner:v2.7.0",
            )
        ],
        ({"cleanup": {"image": "localhost/sig-storage/local-volume-node-cleanup:canary"}}, "remove cleanup.image"),
        ({"cleanup": None}, "--reset-then-reuse-values"),
        ({"prometheusRule": {"enabled": True, "disabledAlerts": ["Held"]}}, "choose from .*LocalVolumeHeld"),
    ],
)
def test_refuses(values, message):
    with pytest.raises(Refused, match=message):
        render(values)
