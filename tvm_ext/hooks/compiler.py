"""All that importing `tvm_ext` changes in TVM itself."""

from types import ModuleType

from tvm_ext import strategies  # noqa: F401  (registers the built-in strategies)
from tvm_ext._tvm import builders
from tvm_ext.hooks import legalize, pipelines
from tvm_ext.runtime import threads


def patch(_tvm: ModuleType) -> None:
    builders.keep_apart_by_thread()
    legalize.install()
    pipelines.install()
    threads.install()
