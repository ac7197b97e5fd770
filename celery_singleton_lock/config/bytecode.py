"""Reads from a wrapper's bytecode which positional arguments it passes to the function it wraps.

Source files can be missing, or newer than the code that runs, and an identity must not depend on
that. So this walks the instructions once, with a stack of descriptions in place of values. It
models the few instructions that load variables, build argument lists and make calls. Of any other
it knows only by how much ``dis`` says that it changes the stack, and its result is unknown.
"""

from __future__ import annotations

import dis
import re
from types import CodeType

#: Arguments as they would be written: ``("?", "first", "*args")``.
Arguments = tuple[str, ...]
#: A variable's name, ``UNKNOWN``, the items of a tuple or a list, or None for a call's empty slot.
_Value = str | Arguments | None

UNKNOWN = "?"

_VARIABLE = re.compile(r"(LOAD|STORE)_(FAST|DEREF)")
_CALL = re.compile(r"CALL(_KW|_METHOD|_FUNCTION(_KW|_EX)?)?")
_LEAVES_NO_RESULT = re.compile(
    r"(POP|STORE|DELETE|DICT)_.*|.*JUMP.*|(MAP|SET)_(ADD|UPDATE)|END_FOR|NOP|NOT_TAKEN|EXTENDED_ARG"
)
_ENDS_PATH = re.compile(r"JUMP_(FORWARD|ABSOLUTE|BACKWARD.*)|RETURN_(VALUE|CONST)|RERAISE|RAISE_.*")


class Unreadable(Exception):
    """The bytecode does not show which arguments the wrapper passes to the function it wraps."""


def passed_on(
    code: CodeType, inner: str, rest: str | None
) -> tuple[set[Arguments], set[Arguments]]:
    """Returns the positional arguments of each call of the variable ``inner``, and each value that
    is assigned to the variable ``rest``, which is the wrapper's ``*args``.

    Functions that are defined inside ``code`` are read too.
    """
    reader = _Reader(code, inner, rest)
    reader.read()
    # The wrapper hands the function to other code, which may call it with any arguments.
    if reader.loads > reader.uses:
        raise Unreadable
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            if rest in (*nested.co_varnames, *nested.co_cellvars):
                raise Unreadable
            calls, assigned = passed_on(nested, inner, rest)
            reader.calls |= calls
            reader.assigned |= assigned
    return reader.calls, reader.assigned


def _as_one(value: _Value) -> str:
    """Describes a value as one argument: by its variable's name, or as unknown."""
    return value if isinstance(value, str) else UNKNOWN


def _as_starred(value: _Value) -> Arguments:
    """Describes the arguments that ``*value`` would give."""
    return value if isinstance(value, tuple) else (f"*{value}",)


class _Reader:
    """Walks the instructions of one code object, and collects ``calls`` and ``assigned``."""

    def __init__(self, code: CodeType, inner: str, rest: str | None) -> None:
        self._code, self._inner, self._rest = code, inner, rest
        self._stack: list[_Value] = []
        #: How many of the next call's arguments are keywords.
        self._keywords = 0
        self.calls, self.assigned = set[Arguments](), set[Arguments]()
        #: How often ``inner`` is loaded, and how often that is for a call or for an attribute.
        self.loads = self.uses = 0

    def read(self) -> None:
        arriving: dict[int, list[list[_Value]]] = {}  # For each offset, the stacks that jump to it.
        falls_through = True
        for instruction in dis.get_instructions(self._code):
            stacks = arriving.pop(instruction.offset, []) + [self._stack] * falls_through
            self._stack = _in_common(stacks)
            if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
                jumped = _resized(self._stack, _effect(instruction, jump=True))
                arriving.setdefault(instruction.argval, []).append(jumped)
            self._step(instruction)
            falls_through = not _ENDS_PATH.fullmatch(instruction.opname)

    def _pop(self, count: int) -> list[_Value]:
        """Pops values, the deepest first. Missing ones are unknown: this happens in an exception's
        handler, which no jump leads to, so that it starts with an empty stack here.
        """
        return [self._stack.pop() if self._stack else UNKNOWN for _ in range(count)][::-1]

    def _step(self, instruction: dis.Instruction) -> None:
        name, number, stack = instruction.opname, instruction.arg or 0, self._stack
        if accesses := _VARIABLE.findall(name):  # One instruction can name two variables.
            variables = instruction.argval if len(accesses) > 1 else [instruction.argval]
            for (action, kind), variable in zip(accesses, variables, strict=True):
                self._access(action, kind, variable)
        elif _CALL.fullmatch(name):
            self._call(name, number + 2 if name == "CALL" else 1 - _effect(instruction))
        elif name == "KW_NAMES":
            self._keywords = len(self._code.co_consts[number])
        elif name == "PUSH_NULL":
            stack.append(None)
        elif name == "LOAD_CONST" and isinstance(instruction.argval, tuple):
            stack.append((UNKNOWN,) * len(instruction.argval))
        elif name in ("BUILD_TUPLE", "BUILD_LIST"):
            stack.append(tuple(map(_as_one, self._pop(number))))
        elif name == "LIST_APPEND" and number == 1:
            items, item = self._pop(2)
            stack.append((*_as_starred(items), _as_one(item)))
        elif name in ("LIST_EXTEND", "BINARY_ADD") or (name, instruction.argrepr) == (
            "BINARY_OP",
            "+",
        ):
            left, right = self._pop(2)
            stack.append(_as_starred(left) + _as_starred(right))
        elif name == "SWAP":
            first, *between, last = self._pop(number)
            stack += [last, *between, first]
        elif name in ("COPY", "DUP_TOP"):
            values = self._pop(number or 1)
            stack += [*values, values[0]]
        elif name != "PRECALL" and "LIST_TO_TUPLE" not in name + instruction.argrepr:
            self._step_over(instruction)

    def _step_over(self, instruction: dis.Instruction) -> None:
        """Handles an instruction that is not modelled: it resizes the stack, and its result is
        unknown. Reading an attribute of ``inner``, such as ``__name__``, is a harmless use of it.
        """
        if instruction.opname.endswith(("_ATTR", "_METHOD")) and self._stack[-1:] == [self._inner]:
            self._stack[-1] = UNKNOWN
            self.uses += 1
        self._stack = _resized(self._stack, _effect(instruction))
        if self._stack and not _LEAVES_NO_RESULT.fullmatch(instruction.opname):
            self._stack[-1] = UNKNOWN

    def _access(self, action: str, kind: str, variable: str) -> None:
        """Handles a load or a store of a local or a closure's variable."""
        if action == "STORE":
            (value,) = self._pop(1)
            if variable == self._rest:
                self.assigned.add(_as_starred(value))
        elif kind == "FAST" and variable in (*self._code.co_cellvars, *self._code.co_freevars):
            self._stack.append(UNKNOWN)  # This loads the variable's cell, for a nested function.
        else:
            self._stack.append(variable)
            self.loads += variable == self._inner

    def _call(self, name: str, size: int) -> None:
        """Handles a call that takes ``size`` values off the stack, and notes it if it calls
        ``inner``.
        """
        function, *given = [value for value in self._pop(size) if value is not None]
        if name.endswith("_KW"):  # The last value is the tuple of the keywords' names.
            self._keywords = len(_as_starred(given.pop()))
        if function == self._inner:
            self.uses += 1
            if name.endswith("_EX"):
                self.calls.add(_as_starred(given[0]))
            else:
                self.calls.add(tuple(map(_as_one, given[: len(given) - self._keywords])))
        self._keywords = 0
        self._stack.append(UNKNOWN)


def _effect(instruction: dis.Instruction, *, jump: bool = False) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _resized(stack: list[_Value], change: int) -> list[_Value]:
    return [*stack[: max(len(stack) + change, 0)], *[UNKNOWN] * change]


def _in_common(stacks: list[list[_Value]]) -> list[_Value]:
    """Merges the stacks of paths that meet. A value is known only if it is the same on all of
    them."""
    from_the_top = zip(*map(reversed, stacks), strict=False)
    return [values[0] if len(set(values)) == 1 else UNKNOWN for values in from_the_top][::-1]
