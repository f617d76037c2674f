"""The manual covers every flag, key and label, its examples parse, and its links lead somewhere.

tests/deploy checks the metrics against a real scrape.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from agent import main as agent
from agent.config.load import load
from agent.config.model import ClassSettings, Config, DeviceSelector, Prepare
from agent.ledger.file import Ledger
from cleanup_controller import options as cleanup
from common.contract import names
from common.kube.resources import CLAIMS, JOBS, PODS
from common.runtime.clock import Clock
from tests.deploy.chart import render

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text() for page in (*ROOT.glob("*.md"), *sorted((ROOT / "docs").rglob("*.md")))}


def page(name):
    return PAGES[ROOT / "docs" / name]


def examples(language, text=None):
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", text or "\n".join(PAGES.values()), re.MULTILINE | re.DOTALL)


def first_cells(text):
    """The code words in the first column of each table row."""
    return {word for cell in re.findall(r"^\|([^|]*)\|", text, re.MULTILINE) for word in re.findall("`(.*?)`", cell)}


def flags_of(parser):
    return {action.option_strings[-1] for action in parser._actions if action.help != argparse.SUPPRESS}


def test_the_flags_in_the_reference_are_those_of_the_programs():
    documented = {word for word in first_cells(page("configuration.md") + page("cleanup.md")) if word.startswith("--")}
    assert documented == flags_of(agent.parser()) | flags_of(cleanup.parser())


def test_every_key_label_and_variable_is_in_the_reference():
    source = "\n".join(file.read_text() for file in (ROOT / "agent").rglob("*.py"))
    labels = {value.removeprefix(names.PREFIX) for value in vars(names).values() if str(value).startswith(names.PREFIX)}
    variables = set(re.findall(r'"((?:JOB|MY)_[A-Z_]+)"', source))
    wanted = {*Config.keys().values(), *ClassSettings.keys().values(), *labels, *variables} - {""}
    assert wanted - first_cells(page("configuration.md")) == set()
    assert set(DeviceSelector.keys().values()) - first_cells(page("disks.md")) == set()
    assert set(Prepare.keys().values()) - first_cells(page("prepare.md")) == set()


def test_the_config_examples_load_with_no_warning():
    configs = []
    for text in examples("yaml"):
        documents = list(yaml.safe_load_all(text))
        configs += [document["data"] for document in documents if "storageClassMap" in document.get("data", ())]
        configs += [{"storageClassMap": text}] if text.startswith("# storageClassMap") else []
    assert len(configs) >= 2
    for config in configs:
        loaded = load({key: value.encode() for key, value in config.items()})
        assert loaded.config.classes
        assert not loaded.warnings


def test_the_server_accepts_the_first_pod(cluster):
    text = (ROOT / "deploy/first-pod.yaml").read_text()
    for resource, document in zip((CLAIMS, PODS), yaml.safe_load_all(text), strict=True):
        strict = {"dryRun": "All", "fieldValidation": "Strict"}
        assert cluster.api.create(resource, document, cluster.namespace, strict)["kind"] == resource.kind


def test_the_shell_examples_parse():
    assert subprocess.run(["bash", "-n"], input="\n".join(examples("sh")), text=True).returncode == 0


def test_the_documented_ledger_opens_whole(tmp_path):
    text = (ROOT / "tests/agent/ledger/format-3.json").read_text()
    (tmp_path / "ledger.json").write_text(text)
    ledger = Ledger(tmp_path, Clock())
    ledger.load()
    ledger.save()
    assert json.loads((tmp_path / "ledger.json").read_text()) == json.loads(text)


def test_each_example_of_values_renders_a_config_that_loads_with_no_warning():
    documents = [document for text in examples("yaml") for document in yaml.safe_load_all(text)]
    all_values = [document for document in documents if document.keys() & {"classes", "cleanup"}]
    assert len(all_values) >= 5
    for values in all_values:
        config = render(values).one("ConfigMap")["data"]
        assert not load({key: value.encode() for key, value in config.items()}).warnings


def test_the_server_accepts_the_ci_job(cluster):
    _, job = map(yaml.safe_load, examples("yaml", page("tasks/ci-scratch-space.md")))
    assert (
        cluster.api.create(JOBS, job, cluster.namespace, {"dryRun": "All", "fieldValidation": "Strict"})["kind"]
        == "Job"
    )


@pytest.mark.parametrize("source", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(source):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[source]):
        target = (source.parent / file).resolve() if file else source
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_karpenter_node_pool_is_complete_and_removes_no_node_by_itself():
    """The fields are those that the NodePool CRD of karpenter.sh/v1 requires, in any of its releases."""
    (pool,) = (each for each in map(yaml.safe_load, examples("yaml", page("autoscaling.md"))) if "kind" in each)
    assert (pool["apiVersion"], pool["kind"], bool(pool["metadata"]["name"])) == ("karpenter.sh/v1", "NodePool", True)
    node, disruption = pool["spec"]["template"]["spec"], pool["spec"]["disruption"]
    assert node["nodeClassRef"].keys() == {"group", "kind", "name"}
    assert all(each.keys() >= {"key", "operator"} for each in node["requirements"])
    assert all(each.keys() >= {"key", "effect"} for each in node["startupTaints"])
    assert (node["expireAfter"], disruption["consolidateAfter"]) == ("Never", "Never")
    assert disruption["budgets"] == [{"nodes": "0"}]
