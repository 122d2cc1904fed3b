"""The text forms' common syntax: nested calls of names and integers, parsed by `ast` and never evaluated."""

import ast
from typing import Any, NamedTuple

from progrip_core.errors import ProgripError


class Call(NamedTuple):
    """A call such as `box(1, 2)`. An argument is an integer, a name or a call."""

    function: str
    arguments: tuple[Any, ...]

    def __str__(self) -> str:
        """Return the call's text."""
        return f"{self.function}({', '.join(map(str, self.arguments))})"


def parse_calls(text: str) -> list[Call]:
    """Parse one call per statement. `#` starts a comment. Raise ProgripError, naming the line, on anything else."""
    try:
        statements = ast.parse("\n".join(line.strip() for line in text.removeprefix("\ufeff").splitlines())).body
    except SyntaxError as error:
        raise ProgripError(f"Line {error.lineno or 1} of the program: {error.msg}") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise ProgripError(f"The program cannot be parsed: {error}") from error
    calls = []
    for statement in statements:
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
            raise ProgripError(f"Line {statement.lineno} of the program: expected a call")
        calls.append(_convert_expression(statement.value))
    return calls


def _convert_expression(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id=function), args=arguments, keywords=[]):
            return Call(function, tuple(map(_convert_expression, arguments)))
        case ast.Name(id=name):
            return name
        case ast.Constant(value=value) if type(value) is int:
            return value
    raise ProgripError(f"Line {node.lineno} of the program: expected a call, a name or a non-negative integer")
