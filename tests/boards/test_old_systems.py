"""A board whose C library is older than the server's gets ours, and must get all of it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import boards as lab
from support import small_model

from tvm_ext.boards.supervisor import server_program
from tvm_ext.boards.system_libraries import system_libraries
from tvm_ext.hardware import probe
from tvm_ext.native.cache import cached

#: Only debuggers and profilers load these.
TOOLS = {"libc_malloc_debug.so.0", "libmemusage.so", "libpcprofile.so", "libthread_db.so.1"}
OPENCL = "pocl-opencl-icd,ocl-icd-libopencl1"


def output(*command):
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("arch", sorted({probe.host_arch(), "aarch64"}))
def test_the_libraries_that_are_sent_are_complete(arch):
    sent = system_libraries(arch)
    folder = sent["libc.so.6"].parent
    # Debian 12 lists /usr/lib's files under /lib.
    package = output("dpkg", "-S", f"*/{folder.parent.name}/{folder.name}/libc.so.6").split(": ")[0]
    files = map(Path, output("dpkg", "-L", package).splitlines())
    glibc = {each.name for each in files if each.parent.resolve() == folder and ".so" in each.name}
    assert "librt.so.1" in glibc
    assert glibc - TOOLS <= set(sent)

    ours = [each for each in server_program(arch).parent.iterdir() if each.stat().st_size]
    needed = re.findall(r"NEEDED.*\[(.*)\]", output("readelf", "-d", *ours, *sent.values()))
    assert "libc.so.6" in needed
    assert set(needed) <= {*sent, *(each.name for each in ours)}


def debian_11():
    """The packages of a small Debian 11, unpacked but not configured, which needs no root."""

    def fill(folder):
        sources = output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
        assert sources, "apt knows no Debian mirror: run apt-get update"
        options = ["--download-only", "--variant=minbase", f"--include={OPENCL}"]
        command = ["/usr/sbin/debootstrap", *options, "bullseye", folder / "packages"]
        subprocess.run(["fakeroot", *command, sources.split()[0]], check=True)
        for package in (folder / "packages").rglob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, folder / "root"], check=True)
        shutil.rmtree(folder / "packages")

    return cached("debian-11", [OPENCL, probe.host_arch()], fill) / "root"


@pytest.mark.full
def test_a_debian_11_board_runs_a_model_and_finds_its_opencl_device(tmp_path):
    root, feed = debian_11(), small_model.inputs()
    assert list(root.glob("lib/*/libc-2.31.so"))
    mounts = [f"mount --rbind /{each} {root}/{each}" for each in ("proc", "sys", "dev")]
    mounts.append(f"mount --bind {tmp_path} {root}/tmp")
    enter = " && ".join([*mounts, f"HOME=/tmp TMPDIR=/tmp exec /usr/sbin/chroot {root} /bin/sh"])
    (tmp_path / "sh").write_text(f"#!/bin/sh\nexec unshare -r --mount /bin/sh -c '{enter}'\n")
    (tmp_path / "sh").chmod(0o755)
    with (
        lab.sshd(path=tmp_path) as sshd,
        sshd.board(lab.unique_key()) as board,
        board.connect() as session,
    ):
        assert list(tmp_path.glob("*/system/libc.so.6"))
        small_model.check(session.load(small_model.saved("host")).run(**feed), feed)
        # Its PoCL cannot compile for a CPU that is newer than itself, so it runs no kernel here.
        assert session.gpu().name.startswith("pthread")
