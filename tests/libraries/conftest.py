import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """Builds one of stand_ins/, and gives its path."""
    folder = tmp_path_factory.mktemp("stand_ins")

    def build(name, *flags):
        library = folder / f"{name}{hash(flags)}.so"
        if not library.exists():
            source = Path(__file__).with_name("stand_ins") / f"{name}.cc"
            command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", *flags, source, "-ldl"]
            subprocess.run([*command, "-o", library], check=True)
        return str(library)

    return build
