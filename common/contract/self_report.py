"""What an agent or the controller says of itself, in an annotation on its Lease.

The Lease is renewed anyway, so this costs no request of its own, and a reader can tell when the report is old.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, field
from typing import Self

from common.contract import names
from common.runtime.frozen import frozen

MOST_PROBLEMS, LONGEST_SENTENCE = 8, 1000  # Each renewal sends all of the report.


@frozen(kw_only=True)
class SelfReport:
    version: str
    problems: tuple[str, ...] = ()  # why it is not ready
    # The controller has none of the rest.
    classes: tuple[str, ...] = ()
    config_error: str = ""  # why its ConfigMap is not in force
    notices: tuple[str, ...] = ()  # the same as its ProvisionerNotice and ConfigWarning Events
    idle_rules: Mapping[str, str] = field(default_factory=dict)  # by class: its rule, and why that selects no drive

    @classmethod
    def of(cls, annotations: Mapping[str, str]) -> Self | None:
        """None if the Lease has no report, as that of version 0.2.0 has none."""
        try:
            found = json.loads(annotations[names.REPORT])
            return cls(
                version=str(found["version"]),
                config_error=str(found["config_error"]),
                idle_rules={name: str(why) for name, why in found["idle_rules"].items()},
                **{key: tuple(map(str, found[key])) for key in ("problems", "classes", "notices")},
            )
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            return None

    def annotations(self) -> dict[str, str]:
        fields = asdict(self) | {"config_error": self.config_error[:LONGEST_SENTENCE]}
        for key in "problems", "notices":
            fields[key] = [sentence[:LONGEST_SENTENCE] for sentence in sorted(fields[key])[:MOST_PROBLEMS]]
        return {names.REPORT: json.dumps(fields, separators=(",", ":"))}


def no_storage_class(name: str) -> str:
    return f'there is no StorageClass "{name}"; create it'
