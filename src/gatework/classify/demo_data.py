"""The demo dataset: standard library docstrings, labelled by package."""

import ast
import sysconfig
from collections import defaultdict
from pathlib import Path

PACKAGES = [
    *("asyncio", "collections", "concurrent", "email", "http", "importlib"),
    *("logging", "multiprocessing", "tkinter", "unittest", "urllib", "xml"),
]
_DOCUMENTED_NODE = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def load_docstrings() -> tuple[list[str], list[str]]:
    """Return distinct texts and their labels, omitting texts that occur in several packages."""
    packages_by_text = defaultdict(set)
    for package in PACKAGES:
        directory = Path(sysconfig.get_path("stdlib"), package)
        for path in sorted(directory.rglob("*.py")):
            if "test" not in path.relative_to(directory).parts:
                for node in ast.walk(ast.parse(path.read_bytes())):
                    if isinstance(node, _DOCUMENTED_NODE) and (text := ast.get_docstring(node)):
                        packages_by_text[" ".join(text.split())].add(package)
    texts = [text for text, packages in packages_by_text.items() if len(packages) == 1]
    return texts, [packages_by_text[text].pop() for text in texts]
