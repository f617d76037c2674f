"""A record comes out of the packed store as it went in."""

from dataclasses import fields

from hypothesis import given
from hypothesis import strategies as st

from cleanup_controller.model.records import CachedVolume, Location
from cleanup_controller.observe.packed_volumes import PackedVolumes
from common.contract.conditions import Condition

VALUES = {
    str: st.text(max_size=8),
    int: st.integers(0, 2**63),
    bool: st.booleans(),
    Location: st.builds(Location, st.just(()), st.tuples(st.text(max_size=2))),
    Condition: st.builds(Condition, st.text(max_size=2), st.text(max_size=2)),
}
VOLUMES = st.builds(CachedVolume, **{field.name: VALUES[field.type] for field in fields(CachedVolume)})


@given(st.lists(VOLUMES, max_size=5))
def test_every_field_is_kept(volumes):
    packed, plain = PackedVolumes(), {volume.name: volume for volume in volumes}
    packed.update((volume.name, volume) for volume in volumes)
    assert dict(packed) == plain
    for name, volume in plain.items():
        assert packed.pop(name) == volume
        assert packed.get(name) is None
    assert len(packed) == 0
