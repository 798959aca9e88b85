"""The board's half of `board ssh`: one POSIX shell script, and the files that it is sent.

The script reports on the machine, unpacks the server in a private folder, runs it, and removes the
folder however that ends. It all takes one connection, so nothing is left when that is lost.
"""

import shlex
import tarfile
from pathlib import Path

from tvm_ext.boards import facts
from tvm_ext.boards.supervisor import server_program
from tvm_ext.boards.system_libraries import LOADERS, system_libraries
from tvm_ext.native.cache import cached
from tvm_ext.native.runtime import LIBRARIES

# The braces make sh read all of it before it runs any, which leaves the input free for data.
_SCRIPT = r"""{
say() { echo "TVM_EXT $*"; }
unpack() { read -r size && head -c "$size" | gzip -dc | tar -xf -; }
starts() { "$@" --features >/dev/null </dev/null; }

grep -H '' $files 2>/dev/null | while IFS= read -r line; do printf 'TVM_EXT file %s\n' "$line"; done
# With GatewayPorts yes, sshd ignores the address that a forward asks for.
if cat /proc/net/tcp /proc/net/tcp6 2>/dev/null | grep -Eq ": 0+:$tracker_hex 0+:0000 0A"; then
    say exposed
    exit 1
fi

folder=
trap 'cd /; [ -z "$folder" ] || rm -rf "$folder"' EXIT
trap 'exit 1' HUP INT TERM PIPE
for parent in "${TMPDIR:-/tmp}" /var/tmp /dev/shm "$HOME"; do
    folder=$(mktemp -d "$parent/tvm_ext-board.XXXXXX" 2>/dev/null) || continue
    # The file system may be mounted noexec.
    echo : >"$folder/try" && chmod +x "$folder/try" && "$folder/try" 2>/dev/null && break
    rm -rf "$folder"
    folder=
done
[ -n "$folder" ] || { echo "no folder allows writing and running a program" >&2; exit 1; }
cd "$folder" || exit 1
say threads "$TVM_NUM_THREADS"
say machine "$(uname -sm)"

read -r description && unpack || exit 1
set -- "$PWD/board_server"
if ! starts "$@" 2>/dev/null; then
    say old-libraries
    read -r loader && unpack || exit 1
    set -- "$PWD/system/$loader" --library-path "$PWD/system:$PWD" "$@"
    starts "$@" || exit 1
fi
"$@" "$PWD" "$port" "$client_port" 127.0.0.1 "$tracker_port" "$key" "$description"
say ended
exit
}
"""


def script(key: str, port: int, client_port: int, tracker_port: int) -> bytes:
    """The input for `sh`. The server takes `port`, and clients know it as `client_port`."""
    values = {
        "key": key,
        "port": port,
        "client_port": client_port,
        "tracker_port": tracker_port,
        "tracker_hex": f"{tracker_port:04X}",
        "files": " ".join(facts.FILES),
    }
    lines = [f"{name}={shlex.quote(str(value))}\n" for name, value in values.items()]
    return "".join([*lines, _SCRIPT]).encode()


def server_payload(arch: str) -> bytes:
    """The server and TVM's runtime."""
    folder = server_program(arch).parent
    return _archive({name: folder / name for name in ("board_server", *LIBRARIES)})


def system_payload(arch: str) -> bytes:
    """The C and C++ libraries that the server was built with, for a board whose own are too old."""
    files = {f"system/{name}": path for name, path in system_libraries(arch).items()}
    return f"{LOADERS[arch]}\n".encode() + _archive(files)


def _archive(files: dict[str, Path]) -> bytes:
    def fill(folder: Path) -> None:
        with tarfile.open(folder / "files.tar.gz", "w:gz", compresslevel=6) as archive:
            for name, path in files.items():
                member = tarfile.TarInfo(name)
                member.size, member.mode = path.stat().st_size, 0o700
                member.mtime = 1  # A board without a clock finds any real date to be in the future.
                with path.open("rb") as content:
                    archive.addfile(member, content)

    inputs: list[str | bytes] = [*files, *(path.read_bytes() for path in files.values())]
    data = (cached("payload", inputs, fill) / "files.tar.gz").read_bytes()
    return f"{len(data)}\n".encode() + data
