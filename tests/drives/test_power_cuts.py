"""One power cut finds a volume at each step of publishing, binding and wiping.

A volume is kept at a step by letting only so many of the agent's writes to its PV through. The next one is then either
lost with the power, or lands although the agent never hears of it.
"""

import pytest

from common.contract import names
from tests.drives.case import MIDDLE, SECRET, is_zero, on_offer, thorough

# One more than these is never needed: each test with the highest number checks that the agent got to the end.
WRITES_TO_PUBLISH, WRITES_TO_BIND, WRITES_TO_WIPE = 3, 2, 5


def steps(most):
    cuts = [cut for writes in range(most) for cut in (thorough(writes, "lost"), (writes, "lands"))]
    return pytest.mark.parametrize(("writes", "fate"), [*cuts, (most, "none")])


def volume(case, kind, drive_kind="scsi"):
    drive = case.plug(drive_kind)
    case.boot()
    return drive, case.link(drive.path) if kind == "device" else case.mount(drive.path)


def allow(case, writes):
    case.node.proxy.allowed[case.name] = writes


def cut_power_at_the_limit(case, fate, finished):
    refused = case.node.proxy.refused
    case.wait(lambda: case.name in refused or finished(), "the agent to reach its limit or the end")
    case.cut_power()
    assert fate != "none" or case.name not in refused, "the agent makes more writes than these tests have steps for"
    if fate == "lands" and case.name in refused:
        case.node.proxy.deliver(case.name)


def is_published(case):
    return any(on_offer(pv) and names.OFFERED in pv.annotations for pv in case.volumes())


def claim_what_is_on_offer(case):
    """After the boot and before the agent is back, a claim takes the PV if it can."""
    case.boot()
    return next((case.bind(pv) for pv in case.volumes() if on_offer(pv)), None)


@steps(WRITES_TO_PUBLISH)
@pytest.mark.parametrize("kind", ["device", thorough("mount")])
def test_publishing(case, kind, writes, fate):
    """The device is blank. The mount has an operator's file, and so is published in two steps."""
    _, path = volume(case, kind)
    if kind == "mount":
        case.settings["unknownData"] = "Publish"
        case.write(path, "from-the-operator")
    allow(case, writes)
    case.start_agent()
    cut_power_at_the_limit(case, fate, lambda: is_published(case))
    if unseen := claim_what_is_on_offer(case):
        case.write(path)
        case.abandon(unseen)
    case.start_agent()
    if unseen:
        case.held_and_never_offered(unseen)
    else:
        assert case.read(case.offered(path).path) == ("from-the-operator" if kind == "mount" else "")


@steps(WRITES_TO_BIND)
@pytest.mark.parametrize("then", [thorough("kept"), "abandoned"])
def test_binding(case, then, writes, fate):
    _, path = volume(case, "device")
    case.start_agent()
    case.wait(lambda: is_published(case), "the PV")
    allow(case, writes)
    pv = case.use(path)
    case.settle()
    cut_power_at_the_limit(case, fate, lambda: True)
    if then == "abandoned":
        case.abandon(pv)
    case.boot()
    case.start_agent()
    if then == "abandoned":
        case.held_and_never_offered(pv)
    else:
        assert case.read(path) == SECRET
        assert not case.now(pv).health
        case.recycled(pv)


def is_wiped_once_and_no_more(case, path):
    if following := claim_what_is_on_offer(case):
        assert case.read(path) == ""
        case.write(path, "the-next-tenants")
    case.start_agent()
    if following:
        assert case.read(path) == "the-next-tenants"
        assert not case.now(following).health
    else:
        assert case.read(case.offered(path).path) == ""


@steps(WRITES_TO_WIPE)
@pytest.mark.parametrize("kind", ["device", thorough("mount")])
def test_wiping(case, kind, writes, fate):
    _, path = volume(case, kind)
    case.start_agent()
    pv = case.use(path)
    case.settle()
    allow(case, writes)
    case.release(pv)
    cut_power_at_the_limit(case, fate, lambda: is_published(case))
    is_wiped_once_and_no_more(case, path)


@pytest.mark.parametrize("request_kind", ["write", "flush"])
@pytest.mark.parametrize("kind", ["device", thorough("mount")])
def test_a_wipe_that_the_drive_has_not_made_durable(case, kind, request_kind):
    drive, path = volume(case, kind, "virtio")  # The other drivers would reset a drive that does not answer.
    case.start_agent()
    pv = case.use(path)
    drive.medium.hangs_in = request_kind
    case.release(pv)
    case.wait(lambda: drive.medium.hung, f"the wipe's first {request_kind}")
    case.cut_power()
    assert not case.offers_since(pv)
    if kind == "device":
        assert drive.medium.read(MIDDLE, len(SECRET)).decode() == SECRET or request_kind == "write"
    is_wiped_once_and_no_more(case, path)
    assert kind == "mount" or is_zero(drive.medium)
