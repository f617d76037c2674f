from dataclasses import replace

from agent.pools.record import Slice


def with_equal_slices(group, logical_uuids):
    """The group as it is once it has been built."""
    alike = {"group": group.name, "size": group.slice_size, "encrypted": group.layout.encrypt}
    slices = (
        Slice(**alike, number=number, link=f"{group.stem}-{number}", logical_uuid=each)
        for number, each in enumerate(logical_uuids)
    )
    return replace(group, slices=tuple(slices))
