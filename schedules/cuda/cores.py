"""What NVIDIA's GPUs multiply with: one record for each kind of core."""

from dataclasses import dataclass

from tvm_ext.hardware.gpus import Gpu


@dataclass(frozen=True)
class Core:
    """`name` is its class in tiles.h. It multiplies in `precision`, and sums in float32."""

    name: str
    precision: str
    capabilities: range
    #: The multiply-adds of one compute unit in a cycle.
    rate: int
    #: What the cost model multiplies their time by, as fitted beside its other terms.
    pace: float = 0.9
    #: The warps, one below the other, that make one product together.
    warps: int = 1
    #: Whether its sums can be the next product's left side, as attention needs.
    chains: bool = True


_LATER = 1000
#: The fastest first.
CORES = (
    Core("Wgmma", "float16", range(90, 91), 2048, 0.7, warps=4, chains=False),
    Core("Mma<false>", "float16", range(80, _LATER), 1024),
    Core("Mma<false>", "float16", range(75, 80), 512),
    Core("Quads", "float16", range(70, 75), 512, chains=False),
    Core("Mma<true>", "tf32", range(80, _LATER), 512),
    Core("Fma", "float32", range(70, _LATER), 128, 1.45),
)


def available(gpu: Gpu, precision: str) -> list[Core]:
    return [it for it in CORES if it.precision == precision and gpu.capability in it.capabilities]


def has_clusters(gpu: Gpu) -> bool:
    """Whether a block can write to the shared memory of others."""
    return gpu.capability >= 90


def wgmma_source(columns: int) -> str:
    """The definition of `wgmma` for this width, whose sums are each an operand."""
    count = columns // 2
    places = ", ".join(f"%{number}" for number in range(count))
    sums = ", ".join(f"TVM_EXT_SUMS(d[{fragment}])" for fragment in range(columns // 8))
    return f"""
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(TVM_EXT_WGMMA_{columns})
#define TVM_EXT_WGMMA_{columns}
template <>
DEVICE void wgmma<{columns}>(float (&d)[{columns // 8}][4], Descriptor a, Descriptor b) {{
  asm volatile("{{ .reg .pred adds; setp.eq.u32 adds, 0, 0; "
      "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 "
      "{{{places}}}, %{count}, %{count + 1}, adds, 1, 1, 0, 0; }}"
      : {sums} : "l"(a), "l"(b));
}}
#endif"""
