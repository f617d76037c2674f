import string
import threading
from dataclasses import dataclass

import pytest

from common.kube import api as api_module
from common.kube import cache as cache_module
from common.kube import watch as watch_module
from common.kube.api import Api
from common.kube.cache import WatchCache
from common.kube.documents import version_of
from common.kube.resources import CONFIG_MAPS
from common.kube.transport import Transport
from common.runtime.clock import Clock
from lab.wait import stays, until


@dataclass(frozen=True)
class Item:
    name: str
    version: int


@pytest.fixture
def watched(plane, cluster, proxy, tmp_path):
    """A cache of the test's ConfigMaps behind the proxy, and the changes that it reported."""
    kubeconfig = plane.write_kubeconfig(tmp_path / "kubeconfig", server=proxy.url)
    api = Api(Transport("test", Clock(), str(kubeconfig)), Clock())
    changes = []

    def decode(document):
        return Item(document["metadata"]["name"], version_of(document))

    cache = WatchCache(api, CONFIG_MAPS, decode, namespace=cluster.namespace, on_change=changes.append)
    thread = threading.Thread(target=cache.run, daemon=True)
    yield cache, changes, thread.start
    cache.stop()
    thread.join(20)
    assert not thread.is_alive()


def add(cluster, name):
    return cluster.api.create(CONFIG_MAPS, {"metadata": {"name": name}}, cluster.namespace)


def listed(cache):
    return sorted(item.name for item in cache.values())


def test_lists_in_pages_then_follows(watched, cluster, proxy, monkeypatch):
    cache, changes, start = watched
    monkeypatch.setattr(api_module, "PAGE_SIZE", 2)
    for name in "abcde":
        add(cluster, name)
    start()
    until(lambda: cache.synced)
    assert listed(cache) == list("abcde")
    assert len(proxy.seen("continue=")) == 2

    cluster.delete(CONFIG_MAPS, "a", cluster.namespace)
    until(lambda: len(changes) == 6)
    assert (changes[-1].new, changes[-1].final.name) == (None, "a")


def test_a_long_list_comes_in_larger_pages(watched, cluster, proxy, monkeypatch):
    cache, _, start = watched
    monkeypatch.setattr(api_module, "PAGE_SIZE", 2)
    monkeypatch.setattr(cache_module, "MOST_PAGES", 3)
    for name in string.ascii_lowercase:
        add(cluster, name)
    start()
    until(lambda: cache.synced)
    assert listed(cache) == list(string.ascii_lowercase)
    assert len(proxy.seen("continue=")) == len(proxy.seen("limit=8")) == 3


def test_a_deletion_missed_in_a_gap_has_no_final_state(watched, cluster, proxy):
    cache, changes, start = watched
    add(cluster, "a")
    start()
    until(lambda: cache.synced)
    proxy.fail(".", 500)
    proxy.cut_watches()
    until(lambda: not cache.synced)
    cluster.delete(CONFIG_MAPS, "a", cluster.namespace)
    proxy.fail("watch=true", 410, times=1)
    proxy.faults.pop(0)
    until(lambda: cache.synced and not len(cache))
    assert (changes[-1].old.name, changes[-1].final) == ("a", None)


def test_a_cut_watch_resumes_and_still_sees_the_deletion(watched, cluster, proxy):
    cache, changes, start = watched
    add(cluster, "a")
    start()
    until(lambda: cache.synced)
    proxy.fail(".", 500)
    proxy.cut_watches()
    until(lambda: cache.problems())
    cluster.delete(CONFIG_MAPS, "a", cluster.namespace)
    proxy.heal()
    until(lambda: len(changes) == 2)
    assert changes[-1].final.name == "a"


def test_errors_back_off(watched, proxy):
    cache, _, start = watched
    proxy.fail(".", 500)
    start()
    stays(lambda: not cache.synced, seconds=2)
    assert 1 <= len(proxy.requests) <= 8


def test_a_late_write_answer_does_not_bring_back_a_deleted_object(watched, cluster):
    cache, changes, start = watched
    start()
    until(lambda: cache.synced)
    created = add(cluster, "a")
    cluster.delete(CONFIG_MAPS, "a", cluster.namespace)
    until(lambda: len(changes) == 2)
    cache.remember(created)
    assert listed(cache) == []


def test_a_write_answer_shows_before_the_watch_brings_it(watched, cluster, proxy):
    cache, changes, start = watched
    start()
    until(lambda: cache.synced)
    proxy.stall("watch=true")
    add(cluster, "a")
    patched = cluster.api.patch(CONFIG_MAPS, "a", {"data": {"k": "v"}}, cluster.namespace)
    cache.remember(patched)
    assert listed(cache) == ["a"]
    proxy.heal()
    add(cluster, "b")
    until(lambda: listed(cache) == ["a", "b"])
    assert [change.new.version for change in changes if change.key.endswith("/a")] == [version_of(patched)]


def test_a_watch_that_the_server_ends_is_renewed_with_no_gap(watched, cluster, proxy, monkeypatch):
    cache, _, start = watched
    monkeypatch.setattr(watch_module, "LIFETIME", (2, 2))
    start()
    until(lambda: cache.synced)

    def renewed():
        assert cache.synced
        return len(proxy.seen("watch=true")) > 1

    until(renewed)
    add(cluster, "a")
    until(lambda: listed(cache) == ["a"])
    assert len(proxy.seen("limit=")) == 1
