"""The GPU code's part of the numerics id. Comments, docstrings and layout decide no bit, so they are left out."""

import ast
import hashlib
from pathlib import Path

_DOCUMENTED = ast.Module, ast.ClassDef, ast.FunctionDef


def source_digest(folder: Path = Path(__file__).parent) -> str:
    """Hashes the kernels and the code that launches them, which together fix the order of every sum."""
    trees = [_outline(ast.parse(path.read_bytes())) for path in sorted(folder.glob("*.py"))]
    return hashlib.sha256(ascii(trees).encode()).hexdigest()[:16]


def _outline(node: object) -> object:
    """Turns a syntax tree into plain values. Unlike `ast.dump`, the result is the same in every version of Python."""
    if isinstance(node, list):
        return [_outline(each) for each in node]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
        del node.body[0]
    # Newer versions add fields, which are empty in code that older ones can parse.
    fields = {name: _outline(value) for name, value in ast.iter_fields(node) if value is not None and value != []}
    return type(node).__name__, fields
