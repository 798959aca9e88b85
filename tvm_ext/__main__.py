"""`python -m tvm_ext` is `tvm-ext`."""

from tvm_ext.cli import main

main()
