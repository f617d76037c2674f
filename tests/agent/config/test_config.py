import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.config.load import LiveConfig, load, read_folder
from agent.config.values import matches
from common.runtime.errors import UsageError

CLEAN = {
    "storageClassMap": """\
fast:
  hostDir: /mnt/fast
  volumeMode: Block
  blockCleanerCommand:
    - /scripts/shred.sh
    - "2"
""",
    "labelsForPV": 'tier: "1"\nssd: "true"\n',
    "useJobForCleaning": "true",
}
CLASSES = CLEAN["storageClassMap"]


def parse(files):
    return load({key: text.encode() if isinstance(text, str) else text for key, text in files.items()})


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("storageClassMap", CLASSES.replace("\n", "\r\n")),
        ("storageClassMap", CLASSES.replace("\n", "\r")),
        ("storageClassMap", "\ufeff" + CLASSES),
        ("storageClassMap", CLASSES.encode("utf-16")),
        ("storageClassMap", ("\ufeff" + CLASSES).encode("utf-16-be")),
        *[
            ("storageClassMap", "".join(f"\t{line}\r\n" for line in ("---\n" + CLASSES).splitlines()).encode(encoding))
            for encoding in ("utf-8-sig", "utf-16")
        ],
        ("storageClassMap", CLASSES.replace("/mnt", "&a /mnt").replace("Block\n", "&a Block\n")),
        ("storageClassMap", f"---\n# disks\n{CLASSES}...\n"),
        ("storageClassMap", f"{CLASSES}---\n"),
        ("storageClassMap", "".join(f"     {line}  \n" for line in ("---\n" + CLASSES).splitlines())),
        ("storageClassMap", CLASSES.replace("/mnt/fast", "/mnt//fast/")),
        ("storageClassMap", CLASSES.replace("hostDir", "HOSTDIR").replace("Block\n", "block # raw\n")),
        ("storageClassMap", CLASSES.replace('"2"', "2") + "  fsType:\n  namePattern: ''\n  accessMode: ~\n"),
        ("storageClassMap", CLASSES.replace("  volumeMode: Block", "  <<: {volumeMode: Block, hostDir: /other}")),
        (
            "storageClassMap",
            '{\n\t"fast": {"hostDir": "\\/mnt\\/fast", "volumeMode": "Block",\n'
            '\t\t"blockCleanerCommand": ["/scripts/shred.sh", "2"], "fsType": null}}',
        ),
        ("labelsForPV", " tier : 1\n ssd : True"),
        ("labelsForPV", "{tier: 1, ssd: yes}"),
        *[("useJobForCleaning", word) for word in ("yes", '"yes"', "True", '"true"', "on\n", "Y")],
        ("nodeLabelsForPV", ""),
        ("jobTolerations", "# none\n"),
        ("useAlphaAPI", "false"),
        ("minResyncPeriod", "5m0s"),
    ],
)
def test_other_ways_to_write_it_give_the_same_config(key, text):
    assert parse(CLEAN | {key: text}) == parse(CLEAN)


def test_values_and_defaults():
    config = parse({"STORAGECLASSMAP": CLASSES, "labelsForPV": "a: 1.10\nb: 007\nc:\nd: 'yes'"}).config
    fast = config.classes["fast"]
    assert (fast.folder, fast.volume_mode, fast.block_cleaner_command) == (
        "/mnt/fast",
        "Block",
        ("/scripts/shred.sh", "2"),
    )
    assert (fast.access_mode, fast.unknown_data, fast.device_selector) == ("ReadWriteOnce", "Hold", None)
    assert config.labels == {"a": "1.10", "b": "007", "c": "", "d": "yes"}
    assert parse(CLEAN).config.use_job_for_cleaning is True


ON_DEMAND = "  deviceSelector: {types: [disk]}\n  prepare: {onDemand: true}\n"
BOMB = "a: &a [x,x,x,x,x,x,x,x,x]\n" + "".join(f"{n}: &{n} [{f'*{p},' * 9}]\n" for p, n in zip("abcdefg", "bcdefgh"))  # noqa: B905


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ("  namePattern: *\n", 'line 7: a value that starts with * needs quotes, as in "*"'),
        ("  namePattern: *nvme\n", 'line 7: a value that starts with * needs quotes, as in "*nvme"'),
        ("  namePattern: 'sd[b'\n", 'line 7: class "fast": namePattern "sd[b" is not a valid glob'),
        ("fast:\n  hostDir: /x\n", 'line 7: "fast" is also on line 1; remove or rename one'),
        ("  hostdir: /x\n", 'line 7: class "fast": hostdir is given twice'),
        ("  mountDir: mnt\n", 'line 7: class "fast": mountDir "mnt" is relative; give the whole path'),
        ("  mountDir: /mnt/../etc\n", 'line 7: class "fast": mountDir "/mnt/../etc" holds ".."'),
        ("  accessMode: Raw\n", 'line 7: class "fast": accessMode "Raw" is not ReadWriteOnce, '),
        ("  labels:\n    a: b c\n", 'line 8: class "fast": labels.a "b c" is not a label value; use at most 63'),
        ("  labels:\n    local-volume-provisioner/node: x\n", "is set by the agent itself"),
        ("  wipeTimeout: 30\n", "line 7: class \"fast\": wipeTimeout '30' is not a duration such as 30s"),
        ("  verifyDiskIdentity: maybe\n", 'verifyDiskIdentity "maybe" is not true or false'),
        ("  filesystemCleanerCommand: []\n", "filesystemCleanerCommand is empty; name a command"),
        ("  filesystemCleanerCommand: rm -rf\n", "filesystemCleanerCommand must be a list"),
        (
            "b:\n  hostDir: /b\n  blockCleanerComand: [x]\n",
            'line 9: class "b": blockCleanerComand is not a setting; did',
        ),
        ("b:\n  hostDir: /b\n  block_cleaner: [x]\n", "did you mean blockCleanerCommand?"),
        ("b:\n  hostDir: /b\n  blockCleanerCommand: [/scripts/dd_zero.sh, 0]\n", "one number of passes, from 1 up"),
        ("b:\n  mountDir: /b\n", 'line 7: class "b": hostDir is required'),
        ("b:\n", 'line 7: class "b": hostDir is required'),
        ("fsType: xfs\n", 'line 7: class "fsType" is not a StorageClass name'),
        ("\tfsType: xfs\n", "line 7: YAML does not allow a tab here"),
        ("b:\n  hostDir:\xa0/b\n  fsType: xfs\n", "line 8: it has a no-break space"),
        ("---\nb: {hostDir: /b}\n", "line 8: a second YAML document"),
        ("  fsType: \x07\n", "line 7: it holds a control character"),
        ("  x: " + "[" * 30 + "]" * 30, "line 7: it is nested more than 20 deep"),
        ("  x: " + "[" * 500_000, "nest"),
        (BOMB, "more than 100000 values once aliases are expanded"),
        ("  deviceSelector:\n", 'line 7: class "fast": deviceSelector is empty'),
        ("  deviceSelector: {models: [], settleTime: 0s}\n", "deviceSelector is empty"),
        ("  deviceSelector: {models: ['']}\n", "would match every device"),
        ("  deviceSelector: {minSize: big}\n", "'big' is not a size such as 100Gi"),
        ("  deviceSelector: {minSize: 2Gi, maxSize: 1Gi}\n", "maxSize is below minSize"),
        ("  deviceSelector: {types: [disk], serials: [a]}\n", "deviceSelector.serials is not a setting; use types, "),
        ("  deviceSelector: {types: [disk]}\n  excludePaths: [/dev/sda]\n", 'line 8: class "fast": excludePaths is in'),
        ("  topFolder: {mode: 0999}\n", 'topFolder.mode "0999" is not an octal mode'),
        ("  topFolder: {owner: postgres}\n", 'topFolder.owner "postgres" is not a numeric ID'),
        ("  moreFolders: [{hostDir: /b, volumeMode: Block}]\n", "moreFolders.volumeMode is not a setting; use hostDir"),
        ("  moreFolders: [{hostDir: /mnt/fast/}]\n", "moreFolders repeats a hostDir"),
        ("  selector: [{matchExpressions: [{key: a, operator: In}]}]\n", "In needs values"),
        ("  prepare: {}\n", "prepare builds only on drives that a deviceSelector takes"),
        ("  prepare: {encrpyt: true}\n", "prepare.encrpyt is not a setting; did you mean encrypt?"),
        ("  prepare: {cipher: aes}\n", "prepare.cipher is not a setting; use stripe, "),
        ("  prepare: {encrypt: }\n", "prepare.encrypt has no value"),
        ("  prepair: {encrypt: true}\n", "did you mean prepare?"),
        ("  prep: {encrypt: true}\n", "prep is not a setting; indent stripe, "),
        ("  prepare:\n  encrypt: true\n", 'line 8: class "fast": encrypt is not a setting; indent'),
        ("  prepare: {slices: 0}\n", "prepare.slices must be from 1 to 256"),
        ("  prepare: {slices: 1, sliceSize: 1Gi}\n", "sliceSize cannot be given together with slices"),
        ("  prepare: {sliceSize: 500}\n", "sliceSize is below 4Mi"),
        ("  prepare: {onDemand: true, slices: 1}\n", "prepare.onDemand gives each claim its own size; remove slices"),
        ("  prepare: {onDemand: true, sliceSize: 1Gi}\n", "prepare.onDemand gives each claim its own size; remove"),
        ("  prepare: {onDeamnd: true}\n", "did you mean onDemand?"),
        *[
            (f"b:\n  hostDir: /b\n{ON_DEMAND}  blockCleanerCommand: [{each}]\n", "may leave data")
            for each in ("/scripts/quick_reset.sh", "/scripts/fsclean.sh", "/opt/my-cleaner")
        ],
        (f"b:\n  hostDir: /b\n{ON_DEMAND}  namePattern: '*-[0-9]'\n", "namePattern must end in * with onDemand"),
        ("  wipeAfter: 24\n", "wipeAfter '24' is not a duration such as 30s"),
        ("  wipeAfter: 9000h\n", "wipeAfter is longer than a year; to keep data for good, use"),
        ("  prepare: {minDrives: 2}\n", "minDrives applies only to a stripe"),
        ("  deviceSelector: {maxCount: 1}\n  prepare: {stripe: on, minDrives: 2}\n", "minDrives above the"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_in_a_class_gets_its_line_and_the_fix(added, message):
    with pytest.raises(UsageError) as raised:
        parse({"storageClassMap": CLASSES + added})
    assert str(raised.value).startswith("storageClassMap line ")
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("storageClassMaps", "", "did you mean storageClassMap?"),
        ("blockCleanerCommand", "[x]", "is in the wrong place"),
        ("useAlphaAPI", "true", "before 1.10"),
        ("setPVOwnerRef", "perhaps", '"perhaps" is not true or false'),
        ("removeNodeNotReadyTaint", "true", "provisionerNotReadyNodeTaintKey"),
        ("nodeLabelsForPV", "zone", "it must be a list"),
        ("labelsForPV", "a b: c", '"a b" is not a label key'),
        ("labelsForPV", b"a: caf\xe9", "save it as UTF-8"),
        ("labelsForPV", "a: b".encode("utf-16")[:-1], "save it as UTF-8"),
        ("labelsForPV", "a: \x07".encode("utf-16"), "control character"),
    ],
)
def test_a_mistake_in_another_key(key, text, message):
    with pytest.raises(UsageError, match=f"^{key} line 1: ") as raised:
        parse(CLEAN | {key: text})
    assert message in str(raised.value)


def test_other_unknown_keys_only_warn():
    loaded = parse(CLEAN | {"README": "{{ not YAML", "storageClassMap": CLASSES + "  owner: dba\n"})
    assert loaded.config == parse(CLEAN).config
    assert [warning.split('"')[1] for warning in loaded.warnings] == ["README", "owner"]


def test_a_mistake_in_prepare_pauses_that_class_until_it_is_mended(tmp_path):
    file, good = tmp_path / "storageClassMap", "slow: {hostDir: /b}\n" + CLASSES + "  deviceSelector: {types: [disk]}\n"
    file.write_text(good)
    live = LiveConfig(tmp_path)
    for added, changed, paused in [
        ("  fsTyp: xfs\n", False, set()),
        ("  prepar: {encrypt: true}\n", True, {"fast"}),
        ("  prepare: {encrypt: true, slice: 2}\n", False, {"fast"}),
        ("", True, set()),
    ]:
        file.write_text(good + added)
        assert (live.reload(), live.current.paused, bool(live.error)) == (changed, paused, bool(added))


def test_the_size_limit(tmp_path):
    (tmp_path / "labelsForPV").write_text("#" * (1 << 20))
    assert load(read_folder(tmp_path)).config.labels == {}
    (tmp_path / "storageClassMap").write_text("#")
    with pytest.raises(UsageError, match="larger than 1 MiB"):
        read_folder(tmp_path)


PIECES = [
    "a",
    "hostDir",
    "labels",
    "deviceSelector",
    "selector",
    "namePattern",
    "minSize",
    "/x",
    "<<",
    "&a ",
    "*a",
    "!!int ",
]


@given(st.lists(st.sampled_from([*PIECES, ": ", "\n", "  ", "- ", *"[]{},?\"'#1"]), max_size=25).map("".join))
def test_any_text_loads_or_gets_one_line(text):
    for whole in (text, f"c:\n  hostDir: /c\n  {text}"):
        try:
            assert all(
                each.host_dir.startswith("/") for each in parse({"storageClassMap": whole}).config.classes.values()
            )
        except UsageError as error:
            assert str(error).startswith("storageClassMap line ")


@pytest.mark.parametrize(
    ("glob", "name", "expected"),
    [
        ("*", ".hidden", True),
        ("nvme*n1", "nvme10n1", True),
        ("nvme*n1", "nvme1n1p1", False),
        ("sd[^a]", "sdb", True),
        ("sd[^a]", "sda", False),
        ("sd[!a]", "sda", True),
        ("sd[b-d]?", "sdc1", True),
        ("sd[d-b]", "sdc", False),
        ("a\\*", "a*", True),
        ("a\\*", "ab", False),
        ("[\\]-\\^]", "^", True),
        ("a.c", "abc", False),
        ("/dev/*", "/dev/disk/by-id/x", False),
        ("*a" * 40 + "b", "a" * 200, False),
    ],
)
def test_globs_are_gos(glob, name, expected):
    assert matches(glob, name) is expected


@pytest.mark.parametrize("glob", ["[", "[]", "[a-]", "[-a]", "[^]", "a\\"])
def test_bad_globs(glob):
    with pytest.raises(ValueError, match="not a valid glob"):
        matches(glob, "a")


def test_check_explains_each_entry_with_no_cluster_and_no_change(disks, tmp_path):
    folder, config = tmp_path / "disks", tmp_path / "config"
    disks.tmpfs(folder / "ssd0")
    (disks.tmpfs(folder / "used") / "file").touch()
    (folder / "notes\x1b[2J").touch()
    for name in ("link1", "link2"):
        (folder / name).symlink_to((folder / "link1").resolve() if name == "link2" else disks.device())
    (spare := tmp_path / "spare").mkdir()
    blank, formatted = disks.device(), disks.filesystem()
    config.mkdir()
    (config / "storageClassMap").write_text(
        f"fast-disks: {{hostDir: {folder}, unknownData: Hold}}\n"
        f"spare: {{hostDir: {spare}, deviceSelector: {{types: [loop], paths: [{blank}, {formatted}]}}}}\n"
    )
    command = ["local-volume-provisioner", "--check", f"--config-dir={config}", f"--state-dir={tmp_path}/state"]
    env = os.environ | {"MY_NODE_NAME": "node-1", "KUBECONFIG": "/no/such"}
    output = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout

    for line in (
        "publish  ssd0: local-pv-eb137fb0, filesystem of 16Mi",
        "hold     used: ",
        "publish  link1: ",
        "skip     link2: overlap",
        "skip     notes\\x1b[2J: not-a-disk",
        f"device   {blank}: selected",
        f"device   {formatted}: not-blank",
    ):
        assert line in output
    assert (list(spare.iterdir()), (tmp_path / "state").exists()) == ([], False)
    spare.rmdir()
    assert subprocess.run(command, env=env, capture_output=True).returncode == 1


def test_check_under_an_ascii_locale_and_with_a_cleaner_that_cannot_apply(disks, tmp_path):
    for name in ("data", "données"):
        disks.tmpfs(tmp_path / "disks" / name)
    (config := tmp_path / "config").mkdir()
    settings = f"{{hostDir: {tmp_path}/disks, blockCleanerCommand: [my-cleaner], wipeRate: 9Mi, café: 1}}"
    (config / "storageClassMap").write_text(f"fast: {settings}\n")
    command = ["local-volume-provisioner", "--check", f"--config-dir={config}", f"--state-dir={tmp_path}/state"]
    for locale in ({"PYTHONIOENCODING": "ascii"}, {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}):
        output = subprocess.run(command, env=os.environ | locale, capture_output=True, text=True, check=True).stdout
        assert '"caf\\xe9" is not a setting' in output
        assert "blockCleanerCommand does not apply to the mounts" in output
        assert "wipeRate does not slow the wipes of the mounts" in output
        assert "wipeRate does not slow your own blockCleanerCommand" in output
