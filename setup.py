"""Finds the packages. schedules/, strategies/ and tuning_logs/ come in through symlinks."""

from setuptools import find_namespace_packages, setup

setup(
    packages=find_namespace_packages(include=["tvm_ext*"], exclude=["*.__pycache__"]),
    package_data={
        "": ["py.typed", "*.jsonl", "*.json.gz", "*.c", "*.cc", "*.h", "*.md", "*.jinja"]
    },
)
