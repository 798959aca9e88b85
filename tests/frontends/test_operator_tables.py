import runpy
from pathlib import Path

import pytest


def test_the_page_of_operators_is_up_to_date():
    pytest.importorskip("torch")
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "operator_tables.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run: python tools/operator_tables.py"
