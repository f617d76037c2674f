"""What the two images hold."""

import json

import pytest

from common.runtime.flags import version
from lab import images
from lab.wait import until

BOTH = pytest.mark.parametrize(
    ("image", "program"), [(images.AGENT, "local-volume-provisioner"), (images.CLEANUP, "local-volume-node-cleanup")]
)


@pytest.fixture
def inside(store, image):
    """Runs a command in a new container of the image, and gives both of its outputs."""
    container = store.buildah("from", image)
    yield lambda *command: store.buildah("run", container, "--", "sh", "-c", '"$@" 2>&1', "sh", *command)
    store.buildah("rm", container)


@BOTH
def test_the_entry_point_starts_from_bytecode_alone(store, inside, image, program):
    config = json.loads(store.buildah("inspect", "--type=image", image))["OCIv1"]["config"]
    assert config["Labels"]["org.opencontainers.image.title"] == program
    assert config["Entrypoint"] == ["/local-provisioner" if image == images.AGENT else "/main"]
    assert config.get("User", "") == ("" if image == images.AGENT else "65532:65532")

    lines = inside("env", "PYTHONVERBOSE=1", *config["Entrypoint"], "--version").splitlines()
    assert f"{program} {version()}" in lines
    loaded = [line for line in lines if line.startswith("# code object from")]
    assert len(loaded) > 100
    assert [line for line in loaded if not line.endswith(".pyc'")] == []


@pytest.mark.parametrize("image", [images.AGENT, images.CLEANUP])
def test_there_are_no_build_tools_and_no_unused_bulk(inside):
    assert inside("sh", "-c", "for name in cc gcc make hatchling; do command -v $name; done; ls /opt") == "venv"
    packages = set(inside("sh", "-c", "cd /opt/venv/lib/python3*/site-packages; ls -d * kubernetes/*").split())
    assert "kubernetes/client" in packages
    assert packages.isdisjoint({"kubernetes/aio", "aiohttp", "pip", "setuptools", "rich", "pytest"})
    assert int(inside("du", "-sm", "/opt/venv").split()[0]) < 50


def test_the_agent_has_what_custom_cleaners_need_and_reaps_their_orphans(lab, chart):
    node = lab.nodes[0]
    device = node.add_device(f"/mnt/{chart.name}-spare/disk", size=4 << 20)
    node.add_filesystem(f"{chart.folder}/spare")
    chart.install({"namePattern": "none"})

    def shell(script):
        variables = (f"LOCAL_PV_BLKDEVICE={device}", f"LOCAL_PV_FILESYSTEM={chart.folder}/spare")
        return chart.kubectl("exec", chart.agent_on(node), "--", "env", *variables, "bash", "-ec", script)

    shell("type blkdiscard blkid blockdev dd hdparm ionice lsblk mkfs.ext4 nvme shred wipefs")
    shell("source /scripts/common.sh; validateBlockDevice; validateFilesystem")
    for script in ("quick_reset.sh", "blkdiscard.sh", "dd_zero.sh", "shred.sh 1"):
        shell(f"mkfs.ext4 -qF $LOCAL_PV_BLKDEVICE; blkid -p $LOCAL_PV_BLKDEVICE; /scripts/{script}")
        assert shell("wipefs $LOCAL_PV_BLKDEVICE") == "", script
    assert "secret" not in shell("cd $LOCAL_PV_FILESYSTEM; touch secret; /scripts/fsclean.sh >&2; ls")

    orphan = shell("sleep 1 &>/dev/null & echo $!").strip()
    until(lambda: shell(f"test -e /proc/{orphan} || echo gone"), "the orphan to be reaped", pause=0.5)
