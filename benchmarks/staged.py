"""The arguments of the scripts that first prepare a folder, and then time what is in it."""

import argparse
import os
import warnings
from pathlib import Path

import tvm_ext


def arguments(description: str, *more_actions: str) -> argparse.Namespace:
    """It also makes the folder, sets the threads, and puts all tuning records out of force."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("action", choices=("prepare", "time", *more_actions))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", default=[""], help="models with these in their names")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    os.environ.update(TVM_EXT_RECORDS="none", TVM_NUM_THREADS=str(args.threads))
    warnings.simplefilter("ignore", tvm_ext.Notice)
    args.folder.mkdir(parents=True, exist_ok=True)
    return args
