"""`ddpkit launch`, and the flags with which `train` and `doctor` join other processes."""

from typing import Annotated

import typer

from ddpkit.cluster.job import JOIN_SECONDS

Coordinator = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="For several machines: where rank 0 listens."),
]
Processes = Annotated[
    int | None,
    typer.Option(metavar="N", help="The world size, if you start each process yourself."),
]
ProcessId = Annotated[int | None, typer.Option(metavar="I", help="This process's rank, from 0.")]
JoinTimeout = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS", help=f"How long to wait for all ranks.  [default: {JOIN_SECONDS:g}]"
    ),
]


def launch(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="train, doctor or SCRIPT.py, with its flags."),
    ] = None,
    processes: Annotated[
        int, typer.Option(metavar="N", help="The world size, on all machines.")
    ] = 2,
    machines: Annotated[
        int, typer.Option(metavar="N", help="Machines, each of which runs this command.")
    ] = 1,
    machine: Annotated[int, typer.Option(metavar="I", help="This machine's index, from 0.")] = 0,
    coordinator: Coordinator = None,
    join_timeout: JoinTimeout = None,
) -> None:
    """Run a command as several processes that train together."""
    from ddpkit import cluster

    raise typer.Exit(
        cluster.launch(
            command or [],
            processes,
            machines=machines,
            machine=machine,
            coordinator=coordinator,
            timeout=JOIN_SECONDS if join_timeout is None else join_timeout,
        )
    )
