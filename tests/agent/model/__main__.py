"""Runs histories of the model, and prints the story of the first that breaks a promise.

    PYTHONHASHSEED=0 python -m tests.agent.model FOLDER FIRST_SEED[,FIRST_SEED...] COUNT

It touches no disk or server. FOLDER takes the ledgers, and should be on a tmpfs.
"""

import json
import re
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import structlog

from agent.destroy import live_check
from agent.volumes import tokens
from tests.agent.model.on_demand import OnDemandWorld
from tests.agent.model.oracle import Broken
from tests.agent.model.pools import PoolWorld
from tests.agent.model.world import World


def new_world(seed, *arguments):
    """Of every five nodes, one has slices, one has volumes on demand, and the others have mounts and links."""
    return {3: PoolWorld, 4: OnDemandWorld}.get(seed % 5, World)(seed, *arguments)


def take_out_guards(move):
    """The ledger no longer outranks the API, as far as that move needs."""
    before_wipe = live_check.before_wipe

    def credulous(record, pv):
        agrees = (tokens.claim_of(pv), pv.policy) == (record.claim, record.policy)
        return tokens.Verdict.AGREES if agrees else tokens.Verdict.ACCEPTED

    tokens.weigh = credulous
    if move == "old_manifest":
        live_check.before_wipe = lambda api, request: before_wipe(api, replace(request, earlier_claims=(), stamps=()))


def main(folder, first_seeds, count, unguarded_move="", sought=""):
    """With `unguarded_move`, it looks for a history that breaks a promise with the words `sought`."""
    if unguarded_move:
        take_out_guards(unguarded_move)
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    tally = Counter()
    for seed in (int(first) + more for first in first_seeds.split(",") for more in range(int(count))):
        with tempfile.TemporaryDirectory(dir=folder) as state_dir:
            world = new_world(seed, Path(state_dir), tally, unguarded_move)
            try:
                world.run()
            except (Exception, Broken) as error:
                if unguarded_move and not re.match(sought, str(error)):
                    continue
                print(*world.story, f"seed {seed} failed", sep="\n", file=sys.stderr)
                raise
            finally:
                world.agent.die()
    print(json.dumps(tally, sort_keys=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
