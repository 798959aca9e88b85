"""An AArch64 board under qemu's user-mode emulator."""

import contextlib
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator

from tvm_ext.boards.description import Description
from tvm_ext.boards.process import BoardProcess, EndedError
from tvm_ext.boards.supervisor import Board, check_key, server_program, supervise
from tvm_ext.boards.system_libraries import loader
from tvm_ext.boards.tracker import Membership
from tvm_ext.support.errors import Error, gist
from tvm_ext.targets import TargetSpec, hardware, target

_START_SECONDS = 30
# For CPUs that an older qemu lacks, another with the same instructions.
_STAND_INS = {"cortex-a55": "cortex-a76", "generic": "cortex-a53"}


@contextlib.contextmanager
def emulate(
    key: str, *, cpu: TargetSpec = "cortex-a72", tracker: str | None = None
) -> Iterator[Board]:
    """Offer an emulated board under `key` until the block ends.

    `cpu` is any AArch64 CPU that `tvm_ext.target` takes. `tracker` is the "HOST:PORT" to join or
    to start; without it, a new tracker takes a free loopback port.
    """
    check_key(key)
    resolved = target(cpu)
    if resolved.kind.name != "llvm" or hardware(resolved).arch != "aarch64":
        raise Error(
            f"Only AArch64 boards can be emulated, and {cpu} is not one.",
            "Choose a CPU such as cortex-a72 or raspberry-pi-4.",
        )
    chip = hardware(resolved)
    server = [*qemu_command(chip.mcpu), str(server_program("aarch64"))]
    description = Description(chip, tuple(_output([*server, "--features"]).split()), True)

    def launch(
        membership: Membership, stopping: threading.Event
    ) -> tuple[BoardProcess, Description]:
        # The server removes its folder as it ends, unless it is killed.
        leftovers.close()
        folder = tempfile.mkdtemp(prefix="tvm_ext-board.")
        leftovers.callback(shutil.rmtree, folder, ignore_errors=True)
        address = [membership.ip, str(membership.port)]
        process = BoardProcess(
            [*server, folder, "0", "0", *address, key, description.to_json()],
            stopping,
            # Emulated threads that spin while they wait take the host's cores from those that work.
            env={"TVM_THREAD_POOL_SPIN_COUNT": "0"},
        )
        try:
            process.receive(_START_SECONDS)
        except EndedError as ended:
            raise _cannot_start(gist(ended)) from None
        except BaseException:
            process.close()
            raise
        return process, description

    with contextlib.ExitStack() as leftovers, supervise(launch, key, tracker) as board:
        yield board


def qemu_command(mcpu: str) -> list[str]:
    """What to put before an AArch64 program to run it on the CPU that LLVM calls `mcpu`."""
    qemu = shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")
    if qemu is None:
        raise Error("qemu-aarch64 was not found.", "Run: sudo apt-get install qemu-user")
    known = subprocess.run([qemu, "-cpu", "help"], capture_output=True, text=True).stdout.split()
    model = next((name for name in (mcpu, _STAND_INS.get(mcpu)) if name in known), None) or "max"
    return [qemu, "-cpu", model, "-L", str(loader("aarch64").parent.parent)]


def _output(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_START_SECONDS)
    except subprocess.TimeoutExpired:
        raise _cannot_start(f"no answer in {_START_SECONDS} s") from None
    if done.returncode != 0:
        raise _cannot_start(gist(EndedError(done.stderr)))
    return done.stdout


def _cannot_start(reason: str) -> Error:
    return Error(
        f"The emulated board did not start: {reason}",
        "Reinstall qemu-user and g++-aarch64-linux-gnu.",
    )
