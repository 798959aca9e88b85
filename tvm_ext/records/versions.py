"""What a record says of its template's code: a built-in one's version, or else a fingerprint."""

import functools
import sys

from tvm_ext.kernels.registry import Implementation
from tvm_ext.records.fingerprint import fingerprint
from tvm_ext.workloads.epilogue import ALL_STEPS, FIRST_STEPS

# fmt: off
#: Logs of release cb4f470 hold these fingerprints for the first versions of built-in templates.
_FIRST_VERSIONS = frozenset({
    "06a3d2e120a0c5be", "08aec96eb4f53f40", "096e9f54f980f2d4", "0cecc8d002c38107",
    "1e0e437d2cf76d7f", "1ecd37e353fa37e3", "2021f93cbddb48ce", "276ceb7a13812d72",
    "27a7074a33efacc6", "2ac963fd60a5c83b", "330626fca80ef9cd", "332c4d2ec9e5c3ac",
    "34a56c7cb25dbdec", "35fe9394fc416244", "3a82c14dad242cb8", "3bd2e7341b55e38f",
    "453da813e9e8c025", "47d8aedefc5353af", "5a5d668b7123048f", "5be3f90289c207d5",
    "65a0320147063e1b", "69cd786e51550e09", "6b0760020fd2894b", "6e4f6c0c2e0816b6",
    "6ee0ef1127086631", "72276fb5fd9a4b93", "79fa7f90a7f1c8ea", "7c7b8664b56c325b",
    "7fe75ff1a729b08f", "83ec5a725c79257f", "85a1c7c508cff4fe", "8eec3fe178ce9d1e",
    "8f143822faa364bc", "90bcf5f78b7e5580", "9e12447985109fb2", "a0df5b7fd7cf3239",
    "a15a685e5ed032fa", "a41c6489de591147", "a4a43822037f89d7", "a6b7d86986b5dc05",
    "a894ef5e74d083a1", "a9174dcabc52dfea", "a9ec64dd0b4e6237", "aeb324e603172163",
    "b1b77a4fb59ece0b", "be4e4db9177f4bf0", "cbbb9f95c81ae132", "cd157d77adbabb65",
    "db4182847d5b1c52", "df4f7ffe91bacdc5", "e1f83392f81a8b83", "e47705bdc6d1ca7b",
    "e86f2bdff9bb9563", "ecefd4882530594b", "f3ff2645cb71c8f6", "f427b30772a3a81a",
    "f91fe4735f7aa976",
})
# fmt: on


def upgraded(code_hash: str) -> str:
    """What today's log would hold in place of a stored `code_hash`."""
    return "v1" if code_hash in _FIRST_VERSIONS else code_hash


@functools.lru_cache(maxsize=1024)
def code_hash(implementation: Implementation) -> str:
    """That of the records that still apply to `implementation`."""
    it = implementation
    if it.ships:
        module = sys.modules[getattr(it.compute, "func", it.compute).__module__]
        return f"v{module.VERSION}"
    # A new kind of step changes nothing in a template that takes them all.
    fuses = FIRST_STEPS if it.fuses == ALL_STEPS else it.fuses
    parts = it.compute, it.schedule, it.pack, it.tables, it.layout, it.out_layout, fuses
    return upgraded(fingerprint(*parts))
