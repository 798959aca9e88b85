import subprocess

import pytest
from support import boards as lab

from tvm_ext.native.toolchain import cxx

# Functions in TVM's calling convention. Type 1 is an integer, whose value follows a 64-bit header.
KERNELS = """
struct Any { int type, unused; long value; };
extern "C" {
int __tvm_ffi_crash(void*, Any*, int, Any*) { return *(volatile int*)0; }
int __tvm_ffi_spin(void*, Any*, int, Any*) { for (volatile int on = 1; on;) {} return 0; }
int __tvm_ffi_twice(void*, Any* args, int, Any* result) {
  *result = {1, 0, 2 * args[0].value};
  return 0;
}
}
"""


@pytest.fixture(scope="session")
def load_kernels(tmp_path_factory):
    """Gives an RPC session a module with `crash`, `spin` and `twice`."""
    folder = tmp_path_factory.mktemp("kernels")
    (folder / "kernels.cc").write_text(KERNELS)

    def load(remote, arch):
        library = folder / f"{arch}.so"
        if not library.exists():
            command = [cxx(arch), "-shared", "-fPIC", folder / "kernels.cc", "-o", library]
            subprocess.run(command, check=True)
        remote.upload(str(library))
        return remote.load_module(library.name)

    return load


@pytest.fixture
def board():
    with lab.emulated_board(lab.unique_key()) as board:
        yield board
    assert lab.servers(board.key) == []
