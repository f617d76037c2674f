"""The soak's admission webhook, which now and then refuses, alters or hangs the agent's writes to one PV."""

import random
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from common.contract import names
from common.kube.documents import Json
from lab.admission import Review, Webhook

HANG = 3.0  # seconds
MOST_IN_A_ROW = 4


def _set_delete(pv: Json) -> None:
    pv["spec"]["persistentVolumeReclaimPolicy"] = "Delete"


def _strip(section: str, key: str, pv: Json) -> None:
    pv["metadata"].get(section, {}).pop(key, None)


_ALTERATIONS: list[tuple[str, Callable[[Json], None]]] = [
    ("CREATE", _set_delete),
    ("CREATE UPDATE", partial(_strip, "labels", names.NODE)),
    *[("CREATE UPDATE", partial(_strip, "annotations", key)) for key in (names.DISK, names.HELD_FOR)],
]


@dataclass
class _Spell:
    """A run of faults, which falls on the first PV that comes along."""

    tally: str
    left: int
    pv_name: str = ""


class Meddler:
    def __init__(self, webhook: Webhook, chance: random.Random, count: Callable[[str], object]) -> None:
        self._webhook = webhook
        self._chance = chance
        self._count = count
        self._lock = threading.Lock()

    def refuse(self) -> None:
        operations = self._chance.choice(["CREATE", "UPDATE", "DELETE", "CREATE UPDATE DELETE"])
        self._webhook.deny("the soak refuses this", operations, self._spell("writes refused", MOST_IN_A_ROW))

    def alter(self) -> None:
        operations, change = self._chance.choice(_ALTERATIONS)
        self._webhook.mutate(change, operations, self._spell("writes altered", MOST_IN_A_ROW))

    def hang(self) -> None:
        operations = self._chance.choice(["CREATE", "UPDATE", "DELETE"])
        self._webhook.hang(operations, self._spell("writes hung", 1), seconds=HANG)

    def _spell(self, tally: str, most: int) -> Callable[[Review], bool]:
        return partial(self._strikes, _Spell(tally, self._chance.randint(1, most)))

    def _strikes(self, spell: _Spell, review: Review) -> bool:
        with self._lock:
            if not spell.left or spell.pv_name not in ("", review.name):
                return False
            spell.pv_name = review.name
            spell.left -= 1
        self._count(spell.tally)
        return True
