"""One entry of the API reference, from an object's source and docstring."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import truestep

from .markup import block, escaped, joined, table

MODULES = (truestep, truestep.losses, truestep.rewards)


def parts(thing: object) -> dict[str, str]:
    """Split a docstring into its `Args`, `Returns` and `Example`. What comes before them is under ""."""
    opening, *rest = re.split(r"(?m)^(Args|Returns|Example):\n", inspect.cleandoc(thing.__doc__))
    bodies = (textwrap.dedent(it).strip() for it in rest[1::2])
    return {"": opening.strip(), **dict(zip(rest[::2], bodies, strict=True))}


def example(thing: object) -> str:
    """Return the docstring's example, with the imports from truestep that it needs."""
    if not (code := parts(thing).get("Example")):
        return ""
    is_session = code.startswith(">>>")
    statements = "\n".join(re.findall(r"(?m)^>>> (.*)", code)) if is_session else code
    used = {it.id for it in ast.walk(ast.parse(statements)) if isinstance(it, ast.Name)}
    wanted = {module.__name__: sorted(used & {*module.__all__}) for module in MODULES}
    imports = [f"from {module} import {', '.join(names)}" for module, names in wanted.items() if names]
    if is_session:
        return "\n".join([*(f">>> {it}" for it in imports), code])
    return ("\n" if code.startswith("from ") else "\n\n").join(filter(None, ["\n".join(imports), code]))


def definition(thing: object) -> ast.FunctionDef | ast.ClassDef:
    """Read the source, since what `inspect.signature` prints depends on the versions of Python and torch."""
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(thing)))).body[0]


def signature(name: str, thing: object) -> str:
    is_dataclass = hasattr(thing, "__dataclass_fields__")
    node = definition(thing.__init__ if inspect.isclass(thing) and not is_dataclass else thing)
    if is_dataclass:
        arguments = [ast.unparse(it).partition(" = ")[0] for it in node.body if isinstance(it, ast.AnnAssign)]
    else:
        arguments = list(declared(node.args))
    arguments = [it for it in arguments if it not in ("self", "cls") and not it.startswith("_")]
    returns = "" if inspect.isclass(thing) else ast.unparse(node.returns).strip("'")
    end = f") -> {returns}" if returns and not returns.startswith("_") else ")"
    line = f"{name}({', '.join(arguments)}{end}"
    return line if len(line) <= 88 else "\n".join([f"{name}(", *(f"    {it}," for it in arguments), end])


def declared(arguments: ast.arguments) -> list[str]:
    def shown(argument: ast.arg, default: ast.expr | None = None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    star = [f"*{shown(arguments.vararg)}"] if arguments.vararg else ["*"] * bool(arguments.kwonlyargs)
    named = map(shown, arguments.kwonlyargs, arguments.kw_defaults)
    rest = [f"**{shown(arguments.kwarg)}"] if arguments.kwarg else []
    return [*map(shown, arguments.args, defaults), *star, *named, *rest]


def without_docstring(function: object) -> str:
    lines, docstring = inspect.getsource(function).splitlines(), definition(function).body[0]
    return "\n".join(lines[: docstring.lineno - 1] + lines[docstring.end_lineno :])


def entry(thing: object, code: str = "") -> str:
    """Write what `thing` does, its example, then `code`, its arguments and its result."""
    found, shown = parts(thing), example(thing)
    arguments = [" ".join(it.split()).split(": ", 1) for it in re.split(r"\n(?=\S)", found.get("Args", "")) if it]
    rows = [[f"`{names.replace(', ', '`<br>`')}`", escaped(it)] for names, it in arguments if names[0] != "_"]
    return joined(
        escaped(found[""]),
        shown and block(shown, "pycon" if shown.startswith(">>>") else "python"),
        code and joined(shown and "**Signature:**", block(code, "py")),
        table(["Argument", "Meaning"], rows) if rows else "",
        f"**Returns:** {escaped(found['Returns'])}" if "Returns" in found else "",
    )


def source_link(thing: object) -> str:
    path = Path(inspect.getfile(inspect.unwrap(thing))).relative_to(Path(truestep.__file__).parent).as_posix()
    return f"Source: [`{path}`](../../src/truestep/{path})"
