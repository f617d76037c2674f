"""The tests of one file share a guest. They all run at once, each on a thread, when pytest reaches the first.

A test takes `case` and its own parameters, and no other fixture. See lockstep.py for how they share a reboot.
"""

from contextlib import closing
from functools import partial

import pytest

from lab.guest.image import agent_disk, system_image
from tests.drives.case import Case
from tests.drives.lockstep import Lockstep
from tests.drives.node import GuestNode
from tests.upgrade.old_release import OldRelease


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    earlier = OldRelease("0.2.0", tmp_path_factory.mktemp("earlier"))
    return system_image(), agent_disk(tmp_path_factory.mktemp("agent"), earlier.site)


@pytest.fixture(scope="module")
def finished_cases(request, plane, images, tmp_path_factory):
    """Runs those tests of the file that were selected."""
    name = request.module.__name__.rpartition(".test_")[2].replace("_", "-")
    items = [item for item in request.session.items if item.module is request.module]
    with closing(GuestNode(name, tmp_path_factory.mktemp(name), plane, *images)) as node:
        lockstep = Lockstep(node)
        cases = {item: Case(node, lockstep, number) for number, item in enumerate(items)}
        errors = lockstep.run({item: partial(item.obj, case, **_parameters(item)) for item, case in cases.items()})
    for item, case in cases.items():
        case.error = errors.get(item)
    return cases


@pytest.fixture
def case(request, finished_cases):
    return finished_cases[request.node]


def pytest_pyfunc_call(pyfuncitem):
    """The test has already run, so this only reports how it ended."""
    case = pyfuncitem.funcargs["case"]
    if case.error:
        pyfuncitem.add_report_section("call", f"PVs; the logs are in {case.machine.folder}", case.describe())
        raise case.error
    return True


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}
