"""The layout of the tests themselves. What several test files need lies in `support`."""

import re
from pathlib import Path


def test_no_file_imports_a_test():
    imports_a_test = re.compile(r"^\s*(from|import) (\w+\.)*(test_|conftest)", re.MULTILINE)
    files = Path(__file__).parent.rglob("*.py")
    assert [file.name for file in files if imports_a_test.search(file.read_text("utf-8"))] == []
