"""`tvm-ext cache`."""

from typing import Annotated

import typer

from tvm_ext.native import kernel_cache


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete every compiled kernel.")] = False,
) -> None:
    """Show or clear the cache of compiled kernels."""
    if clear:
        kernel_cache.trim(-1)
    sizes, limit = kernel_cache.entries().values(), kernel_cache.limit()
    room = f"the limit is {limit // 10**6} MB" if limit else "it is switched off"
    print(f"{kernel_cache.folder()} has {len(sizes)} entries in {sum(sizes) / 1e6:.1f} MB; {room}.")
