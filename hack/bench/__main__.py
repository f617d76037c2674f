"""Runs each scenario for each pair of programs, measures its floor in the same run, and prints the ratios."""

import argparse
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

from bench import busy, cost, database_io, drives, encrypted, first_volume, move, neighbour, on_demand, report, speed
from bench.arena import Figure, Pair, make_mount_points
from common.runtime.flags import count
from lab.confine import confine


def main() -> None:
    parser = argparse.ArgumentParser(prog="hack/bench.sh", description=__doc__)
    parser.add_argument("--installed", required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "--pair",
        nargs=4,
        action="append",
        default=[],
        metavar=("NAME", "AGENT", "CONTROLLER", "DD_ZERO"),
        help="also measure these two commands, which take upstream's flags; DD_ZERO is that agent's dd_zero.sh, "
        "with its shred.sh beside it",
    )
    parser.add_argument(
        "--only",
        help="some of: publish,volumes,nodes,device,files,idle,rest,first,cluster,mounts,busy,recycle,shred,overwrite,"
        "encrypted,neighbour,io,provision,scheduler,claims,move,status; or start or controller, which are the quick "
        "and the large end of cluster; or burst, which is provision without its pool of 500; or none",
    )
    parser.add_argument("--scale", type=count, nargs="+", default=[1], help="multiply each size by each of these")
    parser.add_argument("--runs", type=count, default=1, help="repeat each scenario, and report the medians")
    parser.add_argument("--chart", type=Path, help="also draw the figures into this SVG file")
    parser.add_argument("--keep", type=Path, help="add the figures to those of earlier runs in this file, and show all")
    options = parser.parse_args()
    python = f"{options.installed}/python"
    scenarios: dict[str, Callable[[Sequence[Pair], int], Iterator[Figure]]] = {
        "publish": speed.publish_and_recycle,
        "volumes": speed.many_volumes,
        "nodes": speed.lost_nodes,
        "device": speed.zero_device,
        "files": speed.many_files,
        "idle": cost.idle,
        "rest": cost.at_rest,
        "first": first_volume.first_volume,
        "provision": on_demand.provision,
        "scheduler": on_demand.scheduler_cost,
        "claims": on_demand.idle_beside_claims,
        "cluster": partial(cost.large_cluster, python=python),
        "mounts": busy.mount_beside_others,
        "busy": busy.busy_node,
        "recycle": busy.released_at_once,
        "shred": partial(drives.shred, python=python),
        "overwrite": drives.overwrite_and_read,
        "encrypted": encrypted.recycle_encrypted,
        "neighbour": neighbour.wipe_beside_a_neighbour,
        "io": database_io.database_io,
        "move": partial(move.move_volume, installed=options.installed),
        "status": partial(cost.status, installed=options.installed),
    }
    chosen = options.only.split(",") if options.only else list(scenarios)
    scenarios |= {
        "start": partial(cost.large_cluster, python=python, sizes=[0]),
        "controller": partial(cost.large_cluster, python=python, sizes=[50_000], agents=False),
        "burst": partial(on_demand.provision, with_crowd=False),
        "none": lambda _pairs, _scale: iter(()),
    }
    if unknown := set(chosen) - scenarios.keys():
        parser.error(f"there is no scenario {unknown.pop()}; choose from {','.join(scenarios)}")
    try:
        earlier = report.load(options.keep) if options.keep else []
    except (OSError, ValueError, TypeError) as error:
        parser.error(f"{options.keep} is not a file that --keep wrote ({error}); name another")
    ours = [[f"{options.installed}/local-volume-{program}"] for program in ("provisioner", "node-cleanup")]
    pairs = [Pair("this project", ours[0], ours[1])]
    pairs += [
        Pair(name, shlex.split(agent), shlex.split(controller), dd) for name, agent, controller, dd in options.pair
    ]

    confine()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    figures: list[Figure] = []
    with tempfile.TemporaryDirectory(prefix="lvp-bench-") as scratch:
        make_mount_points(Path(scratch))
        # The sizes take turns, so that a slow stretch of the machine hits them alike.
        for name, _, scale in product(chosen, range(options.runs), options.scale):
            for figure in scenarios[name](pairs, scale):
                print(f"{figure.row}: {figure.who}: {report.show(figure)}", file=sys.stderr, flush=True)
                figures.append(figure)
                if options.keep:
                    report.save(options.keep, report.updated(earlier, figures))
        subprocess.run(["umount", "--lazy", "/etc", "/var/lib"], check=True)
    figures = report.updated(earlier, figures)
    contenders = [who for who in dict.fromkeys([*(p.name for p in pairs), *(f.who for f in figures)]) if who != "floor"]
    print(report.table(figures, contenders))
    if options.chart:
        options.chart.write_text(report.chart(figures, contenders))


if __name__ == "__main__":
    main()
