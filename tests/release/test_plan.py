import pytest
from hypothesis import given
from hypothesis import strategies as st

from release.checkout import Checkout
from release.plan import Image, Release, Repository, choose_release, make_plan
from release.settings import Settings, read_settings
from release.tools import Refusal

REGISTRY = "registry.invalid/team"
RELEASE = Release("v1.2.0", "abc", ("amd64",))


def choose(tags=("v1.2.0",), declared="1.2.0", changes=(), **settings):
    checkout = Checkout("abc", changes, {"v0.9.0": "old"} | dict.fromkeys(tags, "abc"), {"pyproject.toml": declared})
    return choose_release(Settings(REGISTRY, **settings), checkout)


def published(version="v1.2.0", revision="abc", architectures=("amd64",)):
    return Repository(frozenset({version}), Image("sha256:0", dict.fromkeys(architectures, (version, revision))))


@pytest.mark.parametrize(
    ("arguments", "version", "revision"),
    [
        ({}, "v1.2.0", "abc"),
        ({"tags": ("v1.2.0-rc.1", "v1.2.0", "reviewed")}, "v1.2.0", "abc"),
        ({"tags": (), "version": "v1.2.0"}, "v1.2.0", "abc"),
        ({"tags": ("v1.2.0-rc.1",), "declared": "1.2.0rc1", "allow_unstable": True}, "v1.2.0-rc.1", "abc"),
        ({"version": "canary", "allow_unstable": True}, "canary", "abc"),
        ({"changes": (" M a",), "allow_dirty": True}, "v1.2.0", "abc-dirty"),
    ],
)
def test_the_version_that_is_released(arguments, version, revision):
    release = choose(**arguments)
    assert (release.version, release.revision) == (version, revision)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"tags": ("v1.2.0", "v1.3.0")}, "set VERSION to one"),
        ({"declared": "1.2.0rc1"}, "disagrees"),
        ({"version": "v1.3.0-rc.1", "allow_unstable": True}, "disagrees"),
        ({"version": "1.2.0"}, "not a stable version"),
        ({"version": "v01.2.0"}, "not a stable version"),
        *(
            ({"version": version, "allow_unstable": True}, "cannot be an image's version")
            for version in ("latest", "..", "a/b", "-x", "v1.2.0+7", "v1.2.0\n", "é", "a" * 129)
        ),
    ],
)
def test_versions_that_are_refused(arguments, words):
    with pytest.raises(Refusal, match=words):
        choose(**arguments)


@pytest.mark.parametrize(
    ("release", "found", "words"),
    [
        (RELEASE, published(revision="other"), "was built as"),
        (RELEASE, published(architectures=("arm64",)), "is for arm64"),
        (RELEASE, published(architectures=()), "no architecture"),
        (Release("v1.2.0", "abc-dirty", ("amd64",)), published(revision="abc-dirty"), "uncommitted"),
    ],
)
def test_resuming_keeps_only_an_image_of_this_very_release(release, found, words):
    with pytest.raises(Refusal, match=words):
        make_plan(Settings(REGISTRY, resume=True), release, {"a": found, "b": Repository()})


def test_resuming_with_both_images_published_only_moves_latest():
    plan = make_plan(Settings(REGISTRY, resume=True), RELEASE, {"a": published(), "b": published()})
    assert (plan.push, plan.latest_stays) == ((), "")


def test_an_unstable_tag_is_replaced():
    assert make_plan(Settings(REGISTRY), Release("canary", "new", ("amd64",)), {"a": published("canary")}).push == (
        "a",
    )


numbers = st.tuples(*[st.sampled_from([0, 2, 9, 10])] * 3)


@given(numbers, st.sets(numbers, max_size=3), st.sets(numbers, max_size=3))
def test_latest_moves_unless_either_image_has_a_higher_stable_version(ours, first, second):
    tag = "v{}.{}.{}".format
    noise = {"latest", "v99.0.0-rc.1", "99.0.0"}
    found = {
        name: Repository(frozenset({tag(*n) for n in tags} | noise)) for name, tags in (("a", first), ("b", second))
    }
    plan = make_plan(Settings(REGISTRY, allow_override=True), Release(tag(*ours), "abc", ("amd64",)), found)
    assert bool(plan.latest_stays) == any(other > ours for other in first | second)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            ("REGISTRY", text)
            for text in ("", "team", "https://r.invalid", "r.invalid/Team", "r.invalid/a b", "r.invalid/a:1")
        ),
        ("LINUX_ARCH", "linux/amd64"),
        ("BUILD_TOOL", "make"),
    ],
)
def test_a_bad_variable_is_named(name, value):
    with pytest.raises(Refusal, match=f"^{name} "):
        read_settings([], {"REGISTRY": REGISTRY, name: value})


def test_variables_as_people_write_them():
    env = {"REGISTRY": "localhost:5000/", "LINUX_ARCH": "arm64, amd64 arm64", "ALLOW_OVERRIDE": "False", "CONFIRM": "y"}
    settings = read_settings([], env)
    assert (settings.registry, settings.architectures) == ("localhost:5000", ("arm64", "amd64"))
    assert (settings.allow_override, settings.confirm) == (False, True)
