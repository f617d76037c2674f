import pytest

from agent.host.luks import can_bypass_queues


@pytest.mark.parametrize(
    ("release", "version", "safe"),
    [
        ("6.8.0-45-generic", "#45~22.04.1-Ubuntu SMP", True),
        ("6.12.4-talos", "#1 SMP", True),
        ("7.0.1", "#1 SMP", True),
        ("6.6.18", "#1 SMP", True),
        ("6.6.17", "#1 SMP", False),
        ("6.5.200", "#1 SMP", False),
        ("6.1.109-118.189.amzn2023.x86_64", "#1 SMP", True),
        ("6.1.0-26-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.112-1 (2024-09-30)", True),
        ("6.1.0-18-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.76-1 (2024-02-01)", False),
        ("5.15.0-180-generic", "#190~20.04.1-Ubuntu SMP", False),
        ("5.14.0-427.13.1.el9_4.x86_64", "#1 SMP", False),
        ("5.4.280", "#1 SMP", False),
        ("custom", "", False),
    ],
)
def test_dm_crypts_queues_are_bypassed_only_on_a_kernel_that_is_known_to_be_fixed(release, version, safe):
    assert can_bypass_queues(release, version) is safe
