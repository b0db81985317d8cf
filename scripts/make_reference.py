"""Make docs/api.md from the docstrings of the public names. It reads the source, and imports no framework."""

from __future__ import annotations

import argparse
import ast
import functools
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIGHT = ("mdpipe", "mdpipe.config", "mdpipe.sources", "mdpipe.vision", "mdpipe.transforms")  # imported
LIGHT += ("mdpipe.audio", "mdpipe.video")
HEAVY = ("mdpipe.torch", "mdpipe.jax", "mdpipe.mindspore")  # their __all__ must be a literal
WIDTH = 100
Function = ast.FunctionDef


def source_of(module: str) -> Path | None:
    base = ROOT.joinpath(*module.split("."))
    return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)


@functools.cache
def parsed(module: str) -> ast.Module:
    path = source_of(module)
    return ast.parse(path.read_text(encoding="utf-8") if path else "")


def statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        yield from statements(node.body) if isinstance(node, ast.If | ast.Try) else (node,)


def assigned(node: ast.stmt) -> str | None:
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
    return getattr(target, "id", None)


@functools.cache
def find(module: str, name: str) -> tuple[str, ast.stmt] | None:
    """The statement that defines a name, and its module, through any imports."""
    for node in reversed(list(statements(parsed(module).body))):
        if getattr(node, "name", None) == name or assigned(node) == name:
            alias = getattr(node, "value", None)
            return (isinstance(alias, ast.Name) and find(module, alias.id)) or (module, node)
        if isinstance(node, ast.ImportFrom) and node.module and node.module != module:
            for each in node.names:
                wanted = (
                    name if each.name == "*" else each.name if (each.asname or each.name) == name else None
                )
                if wanted and (found := find(node.module, wanted)):
                    return found
    return None


def public_names(module: str) -> list[str]:
    if module in LIGHT:
        names = importlib.import_module(module).__all__
        if module == "mdpipe.sources":  # the datasets are listed under mdpipe
            names = set(names) - set(public_names("mdpipe"))
    else:
        names = next(ast.literal_eval(n.value) for n in parsed(module).body if assigned(n) == "__all__")
    return sorted((name for name in names if not source_of(f"{module}.{name}")), key=str.lower)


def members(module: str, node: ast.ClassDef, listed: set[str]) -> dict[str, tuple[ast.stmt, str]]:
    """Each member with its docstring, those of bases that have no entry of their own included."""
    found: dict[str, tuple[ast.stmt, str]] = {}
    for base in reversed(node.bases):
        name = getattr(getattr(base, "value", base), "id", "")
        home = find(module, name)
        if home and isinstance(home[1], ast.ClassDef):
            inherited = members(*home, listed)
            found |= {key: each for key, each in inherited.items() if name not in listed or key == "__init__"}
    for item, following in zip(node.body, [*node.body[1:], None]):
        if isinstance(item, Function):
            earlier = found.get(item.name, (None, ""))[1]
            found[item.name] = item, ast.get_docstring(item) or earlier
        elif name := assigned(item):
            found[name] = item, ast.get_docstring(ast.Module([following] if following else [], [])) or ""
    return found


def signature(name: str, function: Function, method: bool) -> str:
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults

    def one(argument: ast.arg, default: ast.expr | None = None) -> str:
        kind = f": {ast.unparse(argument.annotation)}" if argument.annotation else ""
        return argument.arg + kind + (f" = {ast.unparse(default)}" if default else "")

    parts = list(map(one, positional, defaults))[method:]
    parts += [f"*{one(given.vararg)}"] if given.vararg else ["*"] * bool(given.kwonlyargs)
    parts += map(one, given.kwonlyargs, given.kw_defaults)
    parts += [f"**{one(given.kwarg)}"] if given.kwarg else []
    returns = ast.unparse(function.returns) if function.returns else "None"
    end = "" if returns == "None" else f" -> {returns}"
    text = f"{name}({', '.join(parts)}){end}"
    if len(text) > WIDTH:
        text = "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){end}"])
    return f"```text\n{text}\n```"


def class_entry(module: str, node: ast.ClassDef, name: str, listed: set[str]) -> Iterator[str]:
    found = members(module, node, listed)
    if "__init__" in found and name not in ("Dataset", "Iterator"):  # those two are made by mdpipe alone
        yield signature(name, found["__init__"][0], method=True)
    yield ast.get_docstring(node) or ""
    fields, methods = [], []
    for key, (item, text) in found.items():
        decorators = " ".join(map(ast.unparse, getattr(item, "decorator_list", ())))
        if key.startswith("_"):
            continue
        if isinstance(item, Function) and "property" not in decorators:
            if text:  # one without is a hook for mdpipe's own use
                methods += [
                    f"#### {name}.{key}",
                    signature(key, item, "staticmethod" not in decorators),
                    text,
                ]
        elif item in node.body or text:
            kind = getattr(item, "annotation", None) or getattr(item, "returns", None)
            typed = f"{key}: {ast.unparse(kind)}" if kind else key
            fields.append(f"- `{typed}` {' '.join(text.split())}".rstrip())
    yield "\n".join(fields)
    yield from methods


def render() -> str:
    modules = [*LIGHT, *filter(source_of, HEAVY)]
    listed = {name for module in modules for name in public_names(module)}
    parts = ["# API reference", "`python scripts/make_reference.py` makes this page from the docstrings."]
    parts.append(" · ".join(f"[{module}](#{module.replace('.', '')})" for module in modules))
    for module in modules:
        parts += [f"## {module}", ast.get_docstring(parsed(module)) or ""]
        for name in public_names(module):
            home, node = find(module, name) or (module, None)
            if not isinstance(node, ast.ClassDef | Function):
                parts += [f"### {name}", f"`{ast.unparse(node)}`" if node else ""]
            elif not ast.get_docstring(node):
                raise SystemExit(f"{module}.{name} is public, and has no docstring")
            elif isinstance(node, Function):
                parts += [f"### {name}", signature(name, node, method=False), ast.get_docstring(node)]
            else:
                parts += [f"### {name}", *class_entry(home, node, name, listed)]
    return "\n\n".join(filter(None, parts)) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the page is stale")
    parser.add_argument("--output", type=Path, default=ROOT / "docs/api.md")
    arguments = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    page, path = render(), arguments.output
    if not arguments.check:
        path.write_text(page, encoding="utf-8")
    elif not path.is_file() or path.read_text(encoding="utf-8") != page:
        raise SystemExit(f"{path} is out of date: run python scripts/make_reference.py")


if __name__ == "__main__":
    main()
