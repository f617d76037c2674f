"""The model's drives. The inventory, its plan, the erases' runner and their live check are real."""

import os
from dataclasses import replace
from types import SimpleNamespace

from agent.destroy import live_check
from agent.drives.inventory import Inventory
from agent.drives.record import WHOLE, AttachedDrive, Drive, Placement
from agent.host.devices import Hardware
from agent.model.wipe import Refused
from common.contract.drive import DriveSpec, DriveStatus, Erasure, LocalDrive

NO_DRIVER = 4095  # so that no device of the machine has the number of a model drive


def number_of(drive):
    return os.makedev(NO_DRIVER, drive.number)


class DriveObjects:
    """The LocalDrives, which outlast the agent. It reads and writes them with no delay."""

    of_other_nodes = frozenset()

    def __init__(self, cluster):
        self.cache, self.on_request, self._cluster = {}, lambda: None, cluster

    def current(self):
        return dict(self.cache)

    def want(self, node, wanted):
        for name, each in wanted.items():
            found = self.cache.get(name)
            if (found and found.generation) != (each.found and each.found.generation):
                continue
            if found is None:
                fields = {"uid": self._cluster.uid("drive"), "version": 0, "generation": 1, "node_uid": node.uid}
                self.cache[name] = LocalDrive(name=name, spec=each.spec, status=DriveStatus(), **fields)
                self.on_request()
            elif each.status is None:
                del self.cache[name]
                self.on_request()
            elif found.spec != each.spec:
                self.ask(found, each.spec)
            else:
                self.cache[name] = replace(found, status=each.status)

    def ask(self, found, spec):
        self.cache[found.name] = replace(found, spec=spec, generation=found.generation + 1)
        self.on_request()

    def out_of_service(self, drive):
        return any(each.spec.out_of_service and each.status.serial == drive.serial for each in self.cache.values())

    def put_all_in_service(self):
        for found in [each for each in self.cache.values() if each.spec.out_of_service]:
            self.ask(found, DriveSpec())


def model_inventory(agent, other_pvs, operations, tasks):
    world = agent.world
    inventory = Inventory(
        api=agent.api,
        view=agent.view,
        other_pvs=other_pvs,
        operations=operations,
        installation="model",
        ledger=agent.ledger,
        reporter=agent.reconciler.reporter,
        health_period=300,
        wake=lambda: None,
        rescan=lambda: None,
    )

    def hardware():
        found = world.hardware()
        drives = tuple(
            AttachedDrive(
                drive=Drive(serial=each.name),
                marks=(each.name,),
                size=each.size,
                number=number_of(each),
                node=each.name,
            )
            for each in found
        )
        under = {each: drive for drive, volumes in found.items() for each in (drive, *volumes)}
        placements = {number_of(each): (Placement(number_of(under[each]), WHOLE, alone=True),) for each in under}
        return Hardware(drives, placements, {number_of(each): (each.name,) for each in under})

    def erase(request, control):
        live_check.before_destroying(other_pvs, request.marks_on_it, request.paths, request.claims)
        found = world.drive_objects.cache.get(request.name)
        if not found or found.spec.erase != request.token:
            raise Refused("its LocalDrive does not ask for this erase")
        world.note(f"  erase of {request.device}")
        world.erase(request.device)
        control.tick(0)
        world.tally["erases"] += 1
        return Erasure(token=request.token, serial=request.device, method="zeroes", bytes_verified=1, time="now")

    inventory.objects, world.drive_objects.on_request = world.drive_objects, inventory._on_request
    inventory._reader, inventory._elsewhere._tasks = SimpleNamespace(read=hardware), tasks
    inventory._erases._erase = erase
    return inventory
