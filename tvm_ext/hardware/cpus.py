"""Hardware descriptions: the few facts about a CPU that the schedules' defaults follow from."""

from dataclasses import dataclass, field, replace

KIB = 1024
FLOAT_BYTES = 4
#: Kernels assume that what they are passed starts at a multiple of this many bytes.
ALIGNMENT = 64

#: For each architecture: its LLVM triple, and the CPU to assume when none is named.
ARCHITECTURES = {
    "x86_64": ("x86_64-linux-gnu", "x86-64"),
    "aarch64": ("aarch64-linux-gnu", "generic"),
    "armv7": ("armv7l-linux-gnueabihf", "cortex-a7"),
    "thumbv7em": ("thumbv7em-none-eabihf", "cortex-m4"),
    "wasm32": ("wasm32-unknown-unknown", "generic"),
}
#: Intel's server cores reach both the last cache and memory over a mesh, and no faster than their
#: few outstanding misses allow. Measured on Xeons with AMX.
_MESHED = (
    *("skylake-avx512", "cascadelake", "cooperlake", "icelake-server"),
    *("sapphirerapids", "emeraldrapids", "graniterapids"),
)
_MESH_L3_BANDWIDTH, _MESH_MEMORY_BANDWIDTH = 5, 4
#: The extensions that integer and float16 kernels choose by: LLVM's names, and /proc/cpuinfo's.
FEATURES = {
    "x86_64": {
        "avx2": "avx2",
        "avx512bw": "avx512bw",
        "avx512vnni": "avx512_vnni",
        "avxvnni": "avx_vnni",
    },
    "aarch64": {"dotprod": "asimddp", "i8mm": "i8mm", "fullfp16": "asimdhp"},
}


@dataclass(frozen=True)
class Cpu:
    """A CPU. `lanes` is float32 values in a vector; `l1` and `l2` are data bytes for each core."""

    name: str
    arch: str
    mcpu: str
    cores: int
    lanes: int
    registers: int
    l1: int
    l2: int
    #: Of `FEATURES`. A record applies to a CPU whether or not its description lists them.
    features: tuple[str, ...] = field(default=(), metadata={"keyed": False})
    #: Vector FMAs, and the bytes that one core can read beyond its L2, in a cycle. 0 is unknown.
    fma_ports: int = field(default=0, metadata={"keyed": False})
    l3_bandwidth: int = field(default=0, metadata={"keyed": False})
    memory_bandwidth: int = field(default=0, metadata={"keyed": False})

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", tuple(sorted(self.features)))

    @property
    def vector_bytes(self) -> int:
        """The size of one vector register."""
        return self.lanes * FLOAT_BYTES

    @property
    def l3_cost(self) -> float | None:
        """The FMAs that could issue while one vector comes from the last cache, if known."""
        return self._slots(self.l3_bandwidth, _MESH_L3_BANDWIDTH)

    @property
    def memory_cost(self) -> float | None:
        """The same for a vector from memory."""
        return self._slots(self.memory_bandwidth, _MESH_MEMORY_BANDWIDTH)

    def _slots(self, stated: int, on_a_mesh: int) -> float | None:
        known = stated or on_a_mesh * (self.mcpu in _MESHED)
        return self.vector_bytes / known * (self.fma_ports or 2) if known else None

    @property
    def is_arm(self) -> bool:
        """Whether the vectors are NEON's."""
        return self.arch in ("aarch64", "armv7")

    def __str__(self) -> str:
        return (
            f"{self.name} ({self.arch}): {self.cores} cores, {self.registers} registers of "
            f"{self.lanes} floats, L1 {self.l1 // KIB} KiB, L2 {self.l2 // KIB} KiB"
        )


def _cortex(mcpu: str, l1_kib: int, l2_kib: int, *features: str) -> Cpu:
    return Cpu(mcpu, "aarch64", mcpu, 4, 4, 32, l1_kib * KIB, l2_kib * KIB, features)


# Cache sizes are the chip maker's choice; these are the usual ones. The A53 and the A72 share
# one L2 within a cluster, so each core is given its part of it.
_A53 = _cortex("cortex-a53", 32, 128)
_A72 = _cortex("cortex-a72", 32, 256)
_A76 = _cortex("cortex-a76", 64, 512, "dotprod", "fullfp16")
_AVX2 = Cpu("avx2", "x86_64", "x86-64-v3", 4, 8, 16, 32 * KIB, 512 * KIB, ("avx2",))
_AVX512 = Cpu(
    "avx512", "x86_64", "x86-64-v4", 4, 16, 32, 32 * KIB, 1024 * KIB, ("avx2", "avx512bw")
)

PRESETS = {
    cpu.name: cpu
    for cpu in (
        _A53,
        _cortex("cortex-a55", 32, 128, "dotprod", "fullfp16"),
        _A72,
        _A76,
        _cortex("cortex-a78", 64, 512, "dotprod", "fullfp16"),
        _cortex("neoverse-n1", 64, 1024, "dotprod", "fullfp16"),
        _cortex("neoverse-v1", 64, 1024, "dotprod", "fullfp16", "i8mm"),
        Cpu("cortex-a7", "armv7", "cortex-a7", 4, lanes=4, registers=16, l1=32 * KIB, l2=128 * KIB),
        replace(_A53, name="raspberry-pi-3"),
        replace(_A72, name="raspberry-pi-4"),
        replace(_A76, name="raspberry-pi-5"),
        # Planned for the two big cores: equal shares would leave them waiting for the small ones.
        replace(_A72, name="rk3399", cores=2, l2=512 * KIB),
        _AVX2,
        replace(_AVX2, name="avx-vnni", features=("avx2", "avxvnni")),
        _AVX512,
        replace(_AVX512, name="avx512-vnni", features=(*_AVX512.features, "avx512vnni")),
        Cpu("cortex-a9", "armv7", "cortex-a9", 4, 4, 16, 32 * KIB, 256 * KIB),
        Cpu("raspberry-pi-2", "armv7", "cortex-a7", 4, 4, 16, 32 * KIB, 128 * KIB),
        # With the 32-bit system, which is the usual one for its 512 MB.
        Cpu("raspberry-pi-zero-2", "armv7", "cortex-a53", 4, 4, 16, 32 * KIB, 128 * KIB),
        replace(_cortex("apple-m1", 128, 3072, "dotprod", "fullfp16"), name="apple-silicon"),
        # On x86-64, V8 keeps two of the sixteen vector registers for itself.
        Cpu("wasm", "wasm32", "generic", 1, 4, 14, 32 * KIB, 512 * KIB),
        # An M4 has no data cache. These sizes keep the kernels' scratch small, as its SRAM is.
        Cpu("cortex-m4", "thumbv7em", "cortex-m4", 1, 4, 8, 2 * KIB, 2 * KIB),
        Cpu("cortex-m7", "thumbv7em", "cortex-m7", 1, 4, 8, 16 * KIB, 32 * KIB),
    )
}


def vector_unit(arch: str, features: set[str]) -> tuple[int, int]:
    """The lanes and the number of vector registers, given /proc/cpuinfo's names of features."""
    if "avx512f" in features:
        return 16, 32
    if "avx" in features:
        return 8, 16
    return 4, {"aarch64": 32, "wasm32": 14, "thumbv7em": 8}.get(arch, 16)


def architecture(machine: str) -> str:
    """Our name for what `uname -m` or an LLVM triple calls `machine`."""
    machine = machine.partition("-")[0].lower()
    if machine in ("x86_64", "amd64"):
        return "x86_64"
    if machine in ("aarch64", "arm64"):
        return "aarch64"
    if machine in ("thumbv7em", "armv7em"):
        return "thumbv7em"
    return "armv7" if machine.startswith(("arm", "thumbv7a")) else machine
