"""The text form of groups and laws. It is parsed with Python's grammar and never evaluated."""

import ast
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

from equipact.errors import ContractError, suggest

MAX_CHARACTERS = 100_000
MAX_DEPTH = 200

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {ast.Mult: operator.mul, ast.Add: operator.add}


def parse(
    text: str, vocabulary: Mapping[str, Any], noun: str, example: str, inner: Mapping[str, Any]
) -> Any:
    """Build what `text` describes from `vocabulary`. Arguments may use the `inner` names too."""
    if len(text) > MAX_CHARACTERS:
        raise ContractError(
            f"The text of a {noun} is limited to {MAX_CHARACTERS:,} characters, got {len(text):,}."
        )
    shown = repr(text if len(text) <= 80 else text[:77] + "...")
    try:
        tree = ast.parse(" ".join(text.split()), mode="eval")
        return _Reader(vocabulary, noun, inner).term(tree.body, 0)
    except ContractError as error:
        raise ContractError(f"In the {noun} {shown}: {error}") from None
    except (SyntaxError, TypeError, ValueError, OverflowError, RecursionError, MemoryError):
        raise ContractError(f"Cannot read the {noun} {shown}. Write it like {example}.") from None


class _Reader:
    def __init__(self, vocabulary: Mapping[str, Any], noun: str, inner: Mapping[str, Any]) -> None:
        self.vocabulary, self.noun = vocabulary, noun
        self.folded = {
            name.casefold(): meaning for name, meaning in {**inner, **vocabulary}.items()
        }

    def term(self, node: ast.expr, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ContractError(f"it has more than {MAX_DEPTH} terms or levels, the limit.")
        match node:
            case ast.Name(id=name):
                return self.look_up(name)
            case ast.Constant(value=int() | float() | str() as value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as number)):
                return -number
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self.term(item, depth + 1) for item in items]
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                operands = self.term(left, depth + 1), self.term(right, depth + 1)
                if not any(isinstance(operand, str | list) for operand in operands):
                    return _OPERATORS[type(sign)](*operands)
            case ast.Subscript(value=base, slice=axes):
                names = axes.elts if isinstance(axes, ast.Tuple) else [axes]
                return self.term(base, depth + 1)[tuple(self.word(n, depth) for n in names)]
            case ast.Call(func=ast.Name(id=name)):
                return self.call(name, node, depth)
        raise SyntaxError

    def word(self, node: ast.expr, depth: int) -> Any:
        """In an argument, a bare name is a word, as `atom` is in S(atom)."""
        return node.id if isinstance(node, ast.Name) else self.term(node, depth + 1)

    def look_up(self, name: str) -> Any:
        if name.casefold() not in self.folded:
            raise ContractError(f"unknown {self.noun} {name!r}. {suggest(name, self.vocabulary)}")
        return self.folded[name.casefold()]

    def call(self, name: str, node: ast.Call, depth: int) -> Any:
        build = self.look_up(name)
        if not callable(build):
            raise ContractError(f"{name} takes no arguments.")
        positional = [self.word(argument, depth) for argument in node.args]
        named = {str(keyword.arg): self.word(keyword.value, depth) for keyword in node.keywords}
        signature = inspect.signature(build)
        try:
            signature.bind(*positional, **named)
        except TypeError as error:
            takes = ", ".join(signature.parameters)
            raise ContractError(f"{name}({takes}): {error}.") from None
        return build(*positional, **named)
