"""`tvm-ext board`: offer boards to a tracker, and list them."""

import contextlib
import logging
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from tvm_ext.boards import Board

app = typer.Typer(help="Offer boards to an RPC tracker, and list them.", no_args_is_help=True)

_TRACKER = "127.0.0.1:9190"

Key = Annotated[str, typer.Option(help="The name that clients ask for. Boards may share one.")]
Tracker = Annotated[
    str, typer.Option(metavar="HOST:PORT", help="The tracker to join, or to start on loopback.")
]


@app.command()
def ssh(
    host: Annotated[str, typer.Argument(help="USER@HOST, or a name from your ssh config.")],
    key: Key,
    rpc_tracker: Tracker = _TRACKER,
    port: Annotated[int | None, typer.Option("--port", "-p", help="The SSH port.")] = None,
    identity: Annotated[
        Path | None, typer.Option("--identity", "-i", help="A private key file.")
    ] = None,
    jump: Annotated[
        str | None, typer.Option("--jump", "-J", help="A jump host, as USER@HOST:PORT.")
    ] = None,
    ssh_config: Annotated[
        Path | None, typer.Option("--ssh-config", "-F", help="Instead of ~/.ssh/config.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that the login may take.")] = 15,
) -> None:
    """Offer a Linux machine that you can reach by SSH, until interrupted."""
    from tvm_ext import boards

    _offer(
        boards.ssh(
            host,
            key,
            tracker=rpc_tracker,
            port=port,
            identity=identity,
            jump=jump,
            config=ssh_config,
            timeout=timeout,
        )
    )


@app.command()
def emulate(
    key: Key,
    rpc_tracker: Tracker = _TRACKER,
    cpu: Annotated[str, typer.Option(help="An AArch64 preset or TOML file.")] = "cortex-a72",
) -> None:
    """Offer an AArch64 board under qemu, until interrupted."""
    from tvm_ext import boards

    _offer(boards.emulate(key, cpu=cpu, tracker=rpc_tracker))


@app.command("list")
def list_boards(
    rpc_tracker: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The tracker to ask.")
    ] = _TRACKER,
) -> None:
    """Show the boards in a tracker's pool."""
    from tvm_ext import boards

    entries = boards.pool(rpc_tracker)
    if not entries:
        print(f"The tracker at {rpc_tracker} has no boards.")
    for entry in entries:
        emulated = f", {entry.emulated} emulated" if entry.emulated else ""
        print(f"{entry.key}: {entry.free} of {len(entry.cpus)} free{emulated}")
        for cpu, count in Counter(entry.cpus).items():
            print(f"  {count} x {cpu or 'stock TVM server'}")


def _offer(offering: "contextlib.AbstractContextManager[Board]") -> None:
    log = logging.getLogger("tvm_ext.boards")
    log.addHandler(logging.StreamHandler(sys.stderr))
    log.setLevel(logging.INFO)
    log.propagate = False
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As nohup leaves SIGHUP.
            signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), offering as board:
        print(f"{board.cpu}{', emulated' if board.emulated else ''}")
        print(f"Ready: use --rpc-tracker {board.tracker} --rpc-key {board.key}. Ctrl-C stops it.")
        sys.stdout.flush()
        while True:
            time.sleep(1)
