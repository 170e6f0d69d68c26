"""Regenerate the parts of the docs that come from docstrings and checkpoints.

    python scripts/generate_docs.py

It rewrites the text between `<!-- generated: KIND ARGUMENTS -->` and `<!-- end -->`. The kind
`stubs MODULE NAME...` gives signatures with docstrings, and `scores MODEL...` gives a Dice table.
"""

import ast
import importlib.util
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from zoo_core.checkpoints.sources import fetch
from zoo_core.names import REGIONS

ROOT = Path(__file__).resolve().parents[1]
GENERATED_REGION = re.compile(r"(<!-- generated: (\w+) (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
DOCUMENTED_SPECIAL_METHODS = ("__call__",)


def find_definition(module: str, name: str) -> tuple[ast.stmt, list[str]]:
    """Return the statement that defines `name` and its file's lines, following re-exports.

    `name` may be a class member, as in "Model.predict".
    """
    if "." in name:
        class_name, member_name = name.split(".")
        definition, lines = find_definition(module, class_name)
        assert isinstance(definition, ast.ClassDef)
        return {get_defined_name(member): member for member in definition.body}[member_name], lines
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin, f"{module} has no source file"
    source = Path(spec.origin).read_text(encoding="utf-8")
    tree = ast.parse(source)
    for statement in reversed(tree.body):  # an implementation follows its overloads
        if get_defined_name(statement) == name:
            return statement, source.splitlines()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return find_definition(node.module or "", name)
    raise LookupError(f"{module} does not define {name}.")


def get_defined_name(statement: ast.stmt) -> str:
    """Return the name that `statement` defines or assigns, or "" if there is none."""
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case (
            ast.Assign(targets=[ast.Name(id=name)])
            | ast.AnnAssign(target=ast.Name(id=name))
            | ast.TypeAlias(name=ast.Name(id=name))
        ):
            return name
    return ""


def format_stub(statement: ast.stmt, lines: list[str]) -> Iterator[str]:
    """Yield a definition's source lines, without function bodies and private members."""
    if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield from lines[statement.lineno - 1 : statement.end_lineno]
        return
    for decorator in statement.decorator_list:
        if ast.unparse(decorator).endswith(("property", "abstractmethod", "classmethod")):
            yield lines[decorator.lineno - 1].replace("cached_", "")
    first = statement.body[0]
    if ast.get_docstring(statement) is not None or first.lineno == statement.lineno:
        yield from lines[statement.lineno - 1 : first.end_lineno]
    else:
        header = lines[statement.lineno - 1 : first.lineno - 1]
        yield from (line for line in header if not line.lstrip().startswith(("#", "@")))
        yield " " * first.col_offset + "..."
    if isinstance(statement, ast.ClassDef):
        for member in statement.body:
            name = get_defined_name(member)
            if name in DOCUMENTED_SPECIAL_METHODS or (name and not name.startswith("_")):
                if isinstance(member, ast.FunctionDef):
                    yield ""
                yield from format_stub(member, lines)


def format_stubs(module: str, *names: str) -> str:
    """Return a Python code block with the stubs of `names` in `module`."""
    stubs = ["\n".join(format_stub(*find_definition(module, name))) for name in names]
    return "```python no-run\n" + "\n\n".join(map(textwrap.dedent, stubs)) + "\n```\n"


def format_scores(*model_names: str) -> str:
    """Return a Markdown table of the models' stored validation scores with all sequences."""
    rows = [["Model", *map(str.upper, REGIONS), "Mean Dice"]]
    rows.append(["---"] * len(rows[0]))
    for name in model_names:
        score = fetch(name).config.scores[0]
        dice = [f"{value:.3f}" for value in (*(score.dice[r] for r in REGIONS), score.mean)]
        rows.append([f"`{name}`", *dice])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def regenerate_text(text: str) -> str:
    """Return a page's `text` with every generated region brought up to date."""

    def regenerate_region(match: re.Match[str]) -> str:
        formatter = format_stubs if match[2] == "stubs" else format_scores
        return match[1] + formatter(*match[3].split()) + match[4]

    return GENERATED_REGION.sub(regenerate_region, text)


if __name__ == "__main__":
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        page.write_text(regenerate_text(page.read_text(encoding="utf-8")), encoding="utf-8")
