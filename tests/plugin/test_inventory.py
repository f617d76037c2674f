"""`list`, `capacity`, and kubectl's habits."""

import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest
import yaml

from common.contract import names
from common.kube.resources import NODES
from common.runtime import flags
from lab.cluster import rule

MIB, GIB = 1 << 20, 1 << 30


def on_terminal(sandbox, *arguments, typed=b""):
    ours, theirs = pty.openpty()
    child = subprocess.Popen(
        ["kubectl-localpv", *arguments], env=sandbox.env, stdin=theirs, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    os.write(ours, typed)
    seen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            seen += chunk
    os.close(ours)
    assert child.wait() == 0, seen
    return seen.decode()


@pytest.fixture
def inventory(sandbox):
    a, b = sandbox.node("a"), sandbox.node("b")
    volumes = {
        "free": sandbox.volume(a, "975Mi", notes={names.MODEL: "Disk\x1b[2J\n9000"}),
        "bound": sandbox.bound(a, "db", size="2Gi"),
        "held": sandbox.held(b, size="4Gi"),
        "sick": sandbox.volume(b, "8Gi", notes={names.HEALTH: "Missing: not mounted", names.NODE_NAME: ""}),
        "lost": sandbox.volume(f"{sandbox.name}-gone", "16Gi"),
    }
    sandbox.volume(a, local=None, hostPath={"path": "/not/local"})
    return a, b, volumes


def test_list_shows_local_volumes_in_each_form_and_filters_them(sandbox, inventory):
    a, b, volumes = inventory

    def rows(*arguments):
        return [line.split() for line in sandbox.run("list", "--class", sandbox.name, *arguments).ok.splitlines()]

    assert rows() == [
        ["NAME", "NODE", "CLASS", "SIZE", "STATE", "CLAIM", "HEALTH"],
        [volumes["free"], a, sandbox.name, "975Mi", "available", "<none>", "OK"],
        [volumes["bound"], a, sandbox.name, "2Gi", "bound", f"{sandbox.name}/db", "OK"],
        [volumes["held"], b, sandbox.name, "4Gi", "held", f"{sandbox.name}/gone(deleted)", "OK"],
        [volumes["sick"], b, sandbox.name, "8Gi", "unhealthy", "<none>", "Missing"],
        [volumes["lost"], f"{sandbox.name}-gone", sandbox.name, "16Gi", "unhealthy", "<none>", "NodeGone"],
    ]
    for wanted, expected in [
        (["--node", b], ["held", "sick"]),
        (["--state=held,Bound"], ["bound", "held"]),
        (["--state=available", "--node", a, "--node", b], ["free"]),
        (["-n", sandbox.name], ["bound", "held"]),
        (["-n", sandbox.name, "-A"], list(volumes)),
        (["--state=available"], ["free"]),
    ]:
        assert [row[0] for row in rows("--no-headers", *wanted)] == [volumes[key] for key in expected]
    assert r"Disk\x1b[2J\n9000" in rows("-o", "wide")[1]
    document = json.loads(sandbox.run("list", "--class", sandbox.name, "-o", "json").ok)
    assert document == yaml.safe_load(sandbox.run("list", "--class", sandbox.name, "-oyaml").ok)
    assert [item["bytes"] for item in document["items"]] == [975 << 20, 2 * GIB, 4 * GIB, 8 * GIB, 16 * GIB]
    nothing = sandbox.run("list", "--class=unheard-of")
    assert (nothing.ok, nothing.err) == ("", "No local volumes found.\n")


def test_capacity_counts_as_free_only_what_a_claim_could_have_and_draws_bars_only_on_a_terminal(sandbox, inventory):
    a, b, _ = inventory
    piped = sandbox.shell(f"kubectl localpv capacity --class {sandbox.name}").ok
    assert [line.split()[1:] for line in piped.splitlines()] == [
        ["NODE", "VOLUMES", "FREE-VOLUMES", "TOTAL", "ALLOCATED", "FREE", "UNAVAILABLE"],
        [a, "2", "1", "2.9Gi", "2Gi", "975Mi", "0"],
        [b, "2", "0", "12Gi", "0", "0", "12Gi"],
        [f"{sandbox.name}-gone", "1", "0", "16Gi", "0", "0", "16Gi"],
        ["<all>", "5", "1", "30.9Gi", "2Gi", "975Mi", "28Gi"],
    ]
    sandbox.env["PYTHONIOENCODING"] = "utf-8"
    assert on_terminal(sandbox, "capacity", "--node", a).splitlines()[1].endswith(" " + "█" * 13 + "░" * 7)
    (sums,) = json.loads(sandbox.run("capacity", "--class", sandbox.name, "-ojson").ok)["classes"]
    assert (sums["usedBytes"], sums["largestFreeBytes"]) == (2 * GIB, 975 << 20)


def test_list_says_what_is_known_of_each_volume_and_no_more(sandbox):
    node, relabelled = sandbox.node("a"), sandbox.node("b")
    upstreams = sandbox.volume(node, notes={names.NODE_NAME: ""})
    sandbox.volume(node, notes={names.NODE_NAME: "", names.PROVISIONED_BY: ""})
    sandbox.volume(node, notes={names.WIPED: "zeroed at 2026-01-02T03:04:05Z"})
    sandbox.released(node)
    sandbox.volume(relabelled)
    sandbox.api.patch(NODES, relabelled, {"metadata": {"labels": {names.HOSTNAME: "other"}}})
    items = sandbox.items("list")
    assert [(i["state"], i["health"].partition(":")[0], i["wipeLevel"], i["claimDeleted"]) for i in items] == [
        ("available", "NotAdopted", "", False),
        ("available", "NotManaged", "", False),
        ("available", "OK", "zeroed", False),
        ("retained", "OK", "", True),
        ("unhealthy", "NodeRelabelled", "", False),
    ]
    assert [item["freeVolumes"] for item in sandbox.items("capacity")] == [3, 0]
    assert list(sandbox.explain(f"pv/{upstreams}")) == ["NotAdopted"]


def test_capacity_counts_a_filesystem_once_on_each_node(sandbox):
    binds, clone, devices = (sandbox.node(name) for name in "abc")
    sandbox.bound(binds, "db", size="536Mi", notes={names.DISK: "ext4:1f2e:/first"})
    for number in range(7):
        sandbox.volume(binds, "536Mi", notes={names.DISK: f"ext4:1f2e:/vol%20{number}"})
    sandbox.volume(clone, "536Mi", notes={names.DISK: "ext4:1f2e:/"})
    for disk in "loop:/images/a", "loop:/images/b", "weak:tmpfs:/mnt/a:/", "weak:tmpfs:/mnt/b:/":
        sandbox.volume(devices, "100Mi", notes={names.DISK: disk})
    keys = "totalBytes", "usedBytes", "freeBytes", "largestFreeBytes"
    assert [[item[key] / MIB for key in keys] for item in sandbox.items("capacity")] == [
        [536, 67, 469, 536],
        [536, 0, 536, 536],
        [400, 0, 400, 100],
    ]


def test_on_a_terminal_it_asks(sandbox):
    volume = sandbox.held(sandbox.node("a"))
    question = f'Context "lab", server https://127.0.0.1:{sandbox.plane.port}: Destroy all data on {volume}? [y/N]'
    assert question in on_terminal(sandbox, "release", volume, "--wipe", typed=b"y\n")
    assert sandbox.cluster.volume(volume).policy == "Delete"


def test_the_context_chooses_credentials_and_namespace_and_is_repeated_in_commands(sandbox):
    config = json.loads(sandbox.kubeconfig.read_text())
    config["users"].append(
        {"name": "weak", "user": {"token": sandbox.cluster.account("weak", [rule("", "nodes", "list")])}}
    )
    config["contexts"].append({"name": "it's weak", "context": {"cluster": "lab", "user": "weak"}})
    config["contexts"].append({"name": "it's far", "context": {"cluster": "lab", "user": "lab", "namespace": "far"}})
    sandbox.kubeconfig.write_text(json.dumps(config))
    assert 'grant the verb "list"' in sandbox.run("list", "--context", "it's weak").error
    assert "in the namespace far" in sandbox.run("--context", "it's far", "explain", "pvc", "x").error
    assert "in the namespace near" in sandbox.run("-n", "near", "explain", "pvc/x", "--context", "it's far").error
    assert "cannot use kubeconfig" in sandbox.run("list", "--context=none").error

    volume = sandbox.held(sandbox.node("a"))
    command = sandbox.run("explain", f"pv/{volume}", "--context", "it's far").ok.splitlines()[-1]
    assert "far" in command
    assert sandbox.shell(f"{command} --yes").ok


def test_help_and_version_need_no_cluster_and_a_closed_pipe_is_quiet(sandbox):
    sandbox.volume(sandbox.node("a"))
    assert sandbox.shell("KUBECONFIG=/none kubectl localpv --version").ok == f"kubectl-localpv {flags.version()}\n"
    assert "approve-cleanup" in sandbox.shell("KUBECONFIG=/none kubectl localpv --help").ok
    assert sandbox.shell(f"kubectl localpv list --class {sandbox.name} | true").err == ""


def test_a_failing_server_is_one_line_and_a_failure(sandbox, proxy):
    proxy.fail(".", 503)
    kubeconfig = sandbox.plane.write_kubeconfig(sandbox.folder / "proxied", server=proxy.url)
    assert "HTTP 503" in sandbox.shell(f"kubectl localpv list --kubeconfig {kubeconfig}").error


def test_bad_arguments_get_one_line(sandbox):
    for arguments, words in [
        ("lst", "invalid choice"),
        ("list --state=full", "is not among available, bound"),
        ("list -o xml", "invalid choice"),
        ("explain job/x", "give a name, or pvc|pod|sts|pv|node|drive/NAME"),
        ("explain absent", "no PV or Node is named absent"),
        ("explain sts absent", "there is no StatefulSet absent in the namespace"),
        ("explain pv/../nodes", "give a name, or"),
        ("explain pv/absent", "there is no PV absent"),
        ("release x", "--wipe --keep-data is required"),
        ("release x --wipe --keep-data", "not allowed with"),
        ("release x --wipe --claim a/b", "--claim needs --keep-data"),
        ("release x --keep-data --claim b", "is not NAMESPACE/NAME"),
        ("release \x1b[2J --wipe", r"'\x1b[2J' is not a name"),
        ("statefulset apply -f /absent", "cannot read /absent"),
        ("statefulset apply -f x --timeout=soon", "is not a duration"),
    ]:
        assert words in sandbox.run(*arguments.split()).error
