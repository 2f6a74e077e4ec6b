"""Arithmetic over named numbers, in Python's notation. Python parses it, and never runs it."""

import ast
import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

from llarp_base.errors import InputError, unknown

MOST_CHARACTERS = 300
MOST_DEPTH = 16
LARGEST = 1e6
"""Of a formula's value, so that its square still fits a float32."""
GRAMMAR = (
    "numbers, + - * / **, comparisons, and, or, not, A if C else B, abs min max sqrt exp log tanh sin cos"
)

Formula = Callable[[Mapping[str, float]], float]

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,  # `**` would give complex numbers.
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.And: lambda *parts: all(parts),
    ast.Or: lambda *parts: any(parts),
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_OF_ONE: dict[str, Callable[..., float]] = {
    "abs": abs,
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "tanh", "sin", "cos")},
}
_OF_SEVERAL: dict[str, Callable[..., float]] = {"min": min, "max": max}


def parse(text: str, names: Collection[str]) -> Formula:
    """Its value is 0 wherever it has no finite one, as after a division by zero or an overflow."""
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"a formula has at most {MOST_CHARACTERS} characters.")
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError, MemoryError):  # The last is the parser's word for deep nesting.
        raise InputError(f"{text!r} is no formula. Use {GRAMMAR}.") from None
    if _depth(tree) > MOST_DEPTH:
        raise InputError(f"a formula is nested at most {MOST_DEPTH} deep.")
    compute = _built(tree.body, names)

    def formula(numbers: Mapping[str, float]) -> float:
        try:
            value = compute(numbers)
        except (ArithmeticError, ValueError):
            return 0.0
        return min(max(value, -LARGEST), LARGEST) if math.isfinite(value) else 0.0

    return formula


def _depth(node: ast.AST) -> int:
    deepest = 0
    for inner in ast.iter_child_nodes(node):
        deepest = max(deepest, _depth(inner))
    return deepest + isinstance(node, ast.expr)


def _built(node: ast.expr, names: Collection[str]) -> Formula:
    """Every value is a float, so no power can grow into a huge integer."""

    def built(*nodes: ast.expr) -> list[Formula]:
        return [_built(inner, names) for inner in nodes]

    match node:
        case ast.Constant(int() | float() as number) if number < 1e300:
            return lambda _: float(number)
        case ast.Name(name):
            if name not in names:
                raise unknown("name", name, names)
            return lambda numbers: numbers.get(name, 0.0)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _applied(_OPERATORS[type(op)], built(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _applied(_OPERATORS[type(op)], built(left, right))
        case ast.BoolOp(op, values):
            return _applied(_OPERATORS[type(op)], built(*values))
        case ast.Compare(left, ops, rights) if all(type(op) in _OPERATORS for op in ops):
            sides = built(left, *rights)
            links = [_applied(_OPERATORS[type(op)], sides[n : n + 2]) for n, op in enumerate(ops)]
            return _applied(_OPERATORS[ast.And], links)
        case ast.IfExp(test, body, orelse):
            condition, then, otherwise = built(test, body, orelse)
            return lambda numbers: then(numbers) if condition(numbers) else otherwise(numbers)
        case ast.Call(ast.Name(name), [argument], []) if name in _OF_ONE:
            return _applied(_OF_ONE[name], built(argument))
        case ast.Call(ast.Name(name), [_, _, *_] as arguments, []) if name in _OF_SEVERAL:
            return _applied(_OF_SEVERAL[name], built(*arguments))
    raise InputError(f"{ast.unparse(node)!r} is not allowed. Use {GRAMMAR}.")


def _applied(function: Callable[..., Any], parts: list[Formula]) -> Formula:
    return lambda numbers: float(function(*[part(numbers) for part in parts]))
