"""The alert rules, under promtool."""

import json
import re
import subprocess

import pytest

from common.contract.drive import DriveHealth, DriveState
from lab.debian import find_unpacked
from tests.deploy.chart import ALERTS, ROOT, RULES

AGENT, CONTROLLER = "local_volume_provisioner_", "local_volume_node_cleanup_"
RELEASE = {"namespace": "ns", "app_kubernetes_io_instance": "r"}
ON, OFF = "1x60", "0x60"  # a sample a minute


def series(name, values, **labels):
    """As the chart's ServiceMonitor labels it."""
    target = RELEASE | {"node": "n1", "pod": "p1", "app_kubernetes_io_part_of": "local-volume-provisioner"}
    target["app_kubernetes_io_component"] = "cleanup" if name.startswith(CONTROLLER) else "agent"
    pairs = ",".join(f'{key.rstrip("_")}="{value}"' for key, value in (target | labels).items())
    return {"series": f"{name}{{{pairs}}}", "values": values}


def volumes(state, values, class_="fast", **labels):
    return series(AGENT + "volumes", values, state=state, class_=class_, **labels)


def unhealthy(pv, problem, values=ON):
    return series(AGENT + "volume_unhealthy", values, pv=pv, problem=problem, class_="fast")


def claimed(name, **labels):
    return series(
        AGENT + "volume_claim", ON, pv=f"pv-{name}", class_="fast", claim_namespace="db", claim=name, **labels
    )


def by_agent(name, unit, used, free):
    figures = {f"filesystem_used_{unit}": used, f"filesystem_free_{unit}": free}
    return [series(AGENT + key, f"{value}x60", pv=f"pv-{name}", class_="fast") for key, value in figures.items()]


def by_kubelet(name, namespace="db", **figures):
    labels = f'{{namespace="{namespace}",persistentvolumeclaim="{name}"}}'
    return [{"series": f"kubelet_volume_stats_{key}{labels}", "values": f"{n}x60"} for key, n in figures.items()]


def cleanup_target(values, **labels):
    return series("up", values, app_kubernetes_io_component="cleanup", **labels)


ON_FAST = {"node": "n1", "class": "fast"}
DISKS = [unhealthy("a", "Missing"), unhealthy("b", "Different"), unhealthy("c", "ReadOnly"), unhealthy("d", "Unknown")]
DISKS += [unhealthy("back", "Missing", "1 1 stale"), unhealthy("mended", "Failing", "1 1 stale")]

DRIVES = [
    *(series(AGENT + "drive_state", ON, drive=state.lower(), state=state) for state in DriveState),
    *(series(AGENT + "drive_health", ON, drive=health.lower(), health=health) for health in DriveHealth),
    series(AGENT + "drive_state", ON, drive="missing", state="Missing", job="scraped-twice"),
    series(AGENT + "drive_state", "1 1 stale", drive="reseated", state="Missing"),
    series(AGENT + "drive_health", "1 1 stale", drive="cooled", health="Failing"),
    series(AGENT + "drive_health", ON, drive="hot", health="Hot", job="scraped-twice"),
    series(AGENT + "drive_health", "1x10 stale", drive="briefly-busy", health="Hot"),
    series(AGENT + "drive_erase_failures", "1+1x60", drive="stuck"),
    series(AGENT + "drive_erase_failures", "1 2 stale", drive="erased"),
]

# The alert, the minute at which it starts to fire, the input, and the labels of what fires.
CASES = [
    (
        "LocalVolumeWipeFailing",
        15,
        [
            series(AGENT + "wipe_failures", "1+1x60", pv="a"),
            series(AGENT + "wipe_failures", "1+1x60", pv="a", job="scraped-twice"),
            series(AGENT + "wipe_failures", "1 2 3 stale", pv="recovered"),
        ],
        [{"node": "n1", "pv": "a"}],
    ),
    (
        "LocalVolumeHeld",
        15,
        [volumes("held", ON), volumes("held", OFF, node="n2"), volumes("retained", ON, node="n2")],
        [ON_FAST],
    ),
    (
        "LocalVolumeDiskMissing",
        5,
        DISKS,
        [ON_FAST | {"pv": "a", "problem": "Missing"}, ON_FAST | {"pv": "b", "problem": "Different"}],
    ),
    (
        "LocalVolumeUnhealthy",
        5,
        DISKS,
        [ON_FAST | {"pv": "c", "problem": "ReadOnly"}, ON_FAST | {"pv": "d", "problem": "Unknown"}],
    ),
    (
        "LocalVolumeNearlyFull",
        5,
        [
            *map(claimed, ("mount", "mount-inodes", "slice", "slice-inodes", "roomy", "no-inodes")),
            claimed("slice", job="scraped-twice"),
            *by_agent("mount", "bytes", 90, 10),
            *by_agent("mount-inodes", "inodes", 100, 0),
            *by_agent("retained", "bytes", 99, 1),
            *by_agent("roomy", "bytes", 89, 11),
            *by_agent("no-inodes", "inodes", 0, 0),
            *by_kubelet("mount", used_bytes=90, available_bytes=10),
            *by_kubelet("slice", used_bytes=98, available_bytes=2),
            *by_kubelet("slice-inodes", used_bytes=1, available_bytes=99, inodes_used=95, inodes_free=5),
            *by_kubelet("roomy", used_bytes=89, available_bytes=11),
            *by_kubelet("roomy", namespace="other", used_bytes=99, available_bytes=1),
            *by_kubelet("no-inodes", inodes_used=0, inodes_free=0),
            *by_kubelet("of-another-driver", used_bytes=99, available_bytes=1),
        ],
        [
            ON_FAST | {"pv": f"pv-{name}", "claim_namespace": "db", "claim": name}
            for name in ("mount", "mount-inodes", "slice", "slice-inodes")
        ],
    ),
    ("LocalVolumeDriveMissing", 15, DRIVES, [{"node": "n1", "drive": "missing"}]),
    ("LocalVolumeDriveFailing", 5, DRIVES, [{"node": "n1", "drive": "failing"}]),
    ("LocalVolumeDriveWorn", 30, DRIVES, [{"node": "n1", "drive": "worn"}]),
    ("LocalVolumeDriveHot", 15, DRIVES, [{"node": "n1", "drive": "hot"}]),
    ("LocalVolumeDriveEraseFailing", 15, DRIVES, [{"node": "n1", "drive": "stuck"}]),
    (
        "LocalVolumeClassExhausted",
        30,
        [
            *(volumes("available", OFF, name) for name in ("fast", "free-elsewhere", "no-disks")),
            *(volumes("bound", ON, name) for name in ("fast", "free-elsewhere")),
            volumes("available", ON, "free-elsewhere", node="n2"),
            volumes("available", OFF, "on-demand"),
            volumes("bound", ON, "on-demand"),
            series(AGENT + "pool_size_bytes", "100x60", class_="on-demand", pool="a"),
        ],
        [{"class": "fast"}],
    ),
    (
        "LocalVolumePoolsNearlyFull",
        30,
        [
            series(f"{AGENT}pool_{figure}_bytes", f"{size}x60", class_=name, pool=name)
            for name, sizes in {"full": (100, 4, 0), "new": (100, 1, 99), "roomy": (100, 6, 0)}.items()
            for figure, size in zip(("size", "free", "zeroing"), sizes, strict=True)
        ],
        [{"class": "full"}],
    ),
    (
        "LocalVolumeConfigRejected",
        5,
        [
            series(AGENT + "config_valid", OFF),
            series(AGENT + "config_valid", ON, node="n2"),
            series(AGENT + "config_valid", ON, app_kubernetes_io_instance="other"),
        ],
        [RELEASE],
    ),
    (
        "LocalVolumeAgentNoLeader",
        10,
        [
            series(AGENT + "leader", OFF),
            series(AGENT + "leader", ON, app_kubernetes_io_instance="shares-the-node"),
            series("up", OFF, node="down"),
            series("up", ON, node="surging"),
            series(AGENT + "leader", ON, node="surging"),
            series(AGENT + "leader", OFF, node="surging", pod="standby"),
            series(AGENT + "leader", "1 1 stale", node="removed"),
            series("up", OFF, node="n9", app_kubernetes_io_part_of="something-else"),
        ],
        [RELEASE | {"node": "n1"}, RELEASE | {"node": "down"}],
    ),
    (
        "LocalVolumeCleanupPaused",
        5,
        [
            series(CONTROLLER + "paused", ON),
            series(CONTROLLER + "paused", OFF, pod="standby"),
            series(CONTROLLER + "paused", OFF, namespace="other"),
        ],
        [RELEASE],
    ),
    (
        "LocalVolumeCleanupNoLeader",
        10,
        [
            series(CONTROLLER + "leader", OFF),
            series(AGENT + "leader", ON),
            cleanup_target(OFF, namespace="down"),
            cleanup_target(OFF, namespace="failed-over"),
            cleanup_target(ON, namespace="failed-over", pod="p2"),
            series(CONTROLLER + "leader", ON, namespace="failed-over", pod="p2"),
            series("up", OFF, namespace="no-controller"),
        ],
        [RELEASE, RELEASE | {"namespace": "down"}],
    ),
    *[
        (
            alert,
            5,
            [
                series(CONTROLLER + gauge, ON),
                series(CONTROLLER + gauge, OFF, pod="standby"),
                series(CONTROLLER + gauge, "1 1 0x60", namespace="passed"),
            ],
            [RELEASE],
        )
        for alert, gauge in (
            ("LocalVolumeReplacementsPaused", "replacements_paused"),
            ("LocalVolumeDuplicated", "duplicate_volumes"),
        )
    ],
]


def promtool(*arguments):
    result = subprocess.run([find_unpacked("promtool", "prometheus"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_rules_are_valid():
    promtool("check", "rules", "--lint-fatal", ALERTS)


@pytest.mark.parametrize(("alert", "minute", "inputs", "firing"), CASES, ids=[case[0] for case in CASES])
def test_fires(tmp_path, alert, minute, inputs, firing):
    [rule] = [rule for rule in RULES if rule["alert"] == alert]

    def expected(labels):
        # An annotation that names a label which the alert lacks fails here.
        def fill(text):
            return re.sub(r"{{ \$labels\.(\w+) }}", lambda match: labels[match[1]], text.replace("{{ $value }}", "1"))

        annotations = {key: fill(text) for key, text in rule["annotations"].items()}
        return {"exp_labels": labels | rule["labels"], "exp_annotations": annotations}

    checks = [
        {"alertname": alert, "eval_time": f"{minute - 1}m", "exp_alerts": []},
        {"alertname": alert, "eval_time": f"{minute}m", "exp_alerts": [expected(labels) for labels in firing]},
    ]
    test = {"interval": "1m", "input_series": inputs, "alert_rule_test": checks}
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.json")


def test_every_alert_has_a_case_and_a_runbook():
    alerts = [rule["alert"] for rule in RULES]
    assert [case[0] for case in CASES] == alerts
    assert re.findall(r"^### (LocalVolume\w+)$", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE) == alerts
