"""Times timm's architectures on a CUDA device, beside PyTorch, in one precision.

Each contestant has a process of its own, and its outputs are checked first. They then take turns,
with inputs and outputs on the device. The weights are seeded.

untuned   our kernels alone, without records
mix       ours and the libraries, as the shipped records and the strategies choose
stock     TVM without this package, in float32
eager     PyTorch with cuDNN's search, under graph replay; in TF32, with PyTorch's defaults
compiled  torch.compile with frozen weights and channels last, under graph replay
"""

import argparse
import functools
import statistics

import turns
import tvm
from cuda_contestants import MODELS, set_up

from tvm_ext.support.tables import aligned

PEERS = ("stock", "eager", "compiled")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--precision", default="float16")
    parser.add_argument("--contestants", nargs="+", default=["untuned", "compiled"])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    set_ups = {
        (name, batch, each): functools.partial(set_up, name, batch, args.precision, each)
        for name in args.models
        for batch in args.batch
        for each in args.contestants
    }
    ours = [each for each in args.contestants if each not in PEERS]
    pairs = [(peer, own) for peer in args.contestants if peer in PEERS for own in ours]
    with turns.field(set_ups) as field:
        for batch in args.batch:
            print(f"\n{tvm.cuda().device_name}, {args.precision}, batch {batch}, median ms")
            rows, ratios = [("", *args.contestants, *map(" / ".join, pairs))], []
            for name in args.models:
                times = field.rounds([(name, batch, it) for it in args.contestants], args.rounds)
                ms = {key[2]: statistics.median(each) * 1e3 for key, each in times.items()}
                ratios.append([ms[peer] / ms[own] for peer, own in pairs])
                cells = (*(f"{it:.3f}" for it in ms.values()), *(f"{it:.2f}" for it in ratios[-1]))
                rows.append((name, *cells))
            means = (f"{statistics.geometric_mean(it):.2f}" for it in zip(*ratios, strict=True))
            last = ("geometric mean", *[""] * len(args.contestants), *means)
            print("\n".join(aligned([*rows, last])), flush=True)


if __name__ == "__main__":
    main()
