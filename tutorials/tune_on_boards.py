"""Tune a model on boards over SSH, compile it from the log, and run it there.

    python tutorials/tune_on_boards.py pi@one pi@two --model net.onnx

Without hosts, an emulated board stands in. The same from the shell, with one terminal a board:

    tvm-ext board ssh pi@one --key pi4
    tvm-ext board ssh pi@two --key pi4
    tvm-ext tune net.onnx --rpc-tracker 127.0.0.1:9190 --rpc-key pi4 --minutes 10

That command also shares its trials among the layers by their time, and prints how to compile.
"""

import argparse
import contextlib

import numpy as np

import tvm_ext
from tvm_ext import autotvm, boards

KEY = "tutorial"


def offer(stack, hosts, ssh_config):
    """Put every board under one key of one tracker, which the first board starts."""
    if not hosts:
        return stack.enter_context(boards.emulate(KEY))
    first = stack.enter_context(boards.ssh(hosts[0], KEY, config=ssh_config))
    for host in hosts[1:]:
        stack.enter_context(boards.ssh(host, KEY, config=ssh_config, tracker=first.tracker))
    return first


def tune(model, board, target, trials, log):
    """Kernels are built here, and timed on whichever board is free."""
    host, _, port = board.tracker.rpartition(":")
    option = autotvm.measure_option(autotvm.LocalBuilder(), autotvm.RPCRunner(KEY, host, int(port)))
    tuner = None
    # There is a task for each implementation of each distinct layer.
    for task in autotvm.task.extract_from_program(model, target, ops=["conv2d"]):
        tuner = autotvm.XGBTuner(task, share=tuner)  # what one task teaches carries to the next
        callbacks = [
            autotvm.callback.log_to_file(log),
            autotvm.callback.progress_bar(trials, prefix=task.name),
        ]
        tuner.tune(trials, option, callbacks=callbacks)


def main():
    parser = argparse.ArgumentParser(description="Tune a model on boards over SSH.")
    parser.add_argument("hosts", nargs="*", help="USER@HOST for each board; they must be alike")
    parser.add_argument("--model", default="espcn")
    parser.add_argument("--trials", type=int, default=8, help="for each task")
    parser.add_argument("--log", default="boards.jsonl")
    parser.add_argument("--ssh-config", help="instead of ~/.ssh/config")
    args = parser.parse_args()

    with contextlib.ExitStack() as stack:
        board = offer(stack, args.hosts, args.ssh_config)
        # An emulator's records never steer a real board, so it has a target of its own.
        target = autotvm.emulated(board.target) if board.emulated else board.target
        tune(args.model, board, target, args.trials, args.log)

        tuned = tvm_ext.compile(args.model, target, records=args.log)
        print(tuned.explain())
        rng = np.random.default_rng(0)
        inputs = [rng.random(port.shape).astype(port.dtype) for port in tuned.signature.inputs]
        with board.connect() as session:
            there = session.load(tuned).run(*inputs)[0]
    here = tvm_ext.compile(args.model).run(*inputs)[0]
    print("the board agrees:", np.abs(there - here).max() <= 5e-4 * np.abs(here).max())


if __name__ == "__main__":
    main()
