"""Exporting a model for C programs. docs/deploy.md describes it."""

from tvm_ext.runtime.deploy import export

__all__ = ["export"]
