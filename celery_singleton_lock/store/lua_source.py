"""Puts a script's source together from the files in a ``lua/`` folder.

Redis keeps nothing between two runs of a script, so each run would define all of the included
functions again. For deliver.lua that is over a hundred, of which most jobs call less than half, and
defining them would take a third of the script's time. So the source is rewritten to define each
included function when a run first uses it:

    local MOST = 3                          local functions = {nil}
    local function is_many(count)           setmetatable(functions, {__index = function(_, number)
      return count > MOST                   functions[1] = function(count)
    end                                       return count > (3)
                                            end
                                            return functions[number] end})
    return is_many(4)                       return functions[1](4)

This asks one thing of the Lua files: no variable, parameter or key in a table constructor may have
the name of an included function or constant. Redis would refuse the script for its syntax.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from importlib.resources import files

_INCLUDE = re.compile(r"^--include (.*)$", re.MULTILINE)
_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_STRING_OR_COMMENT = re.compile(rf"({_STRING})| *--.*")
#: Matches each name. It matches a string, or a field with its dot, as a whole, so that a name in
#: those is not taken for a variable's. Two dots are the operator that joins strings.
_WORD = re.compile(rf"{_STRING}|\.\.|[.:]?\w+")
#: A function at a file's top level: its name, and the rest from its parameters to its ``end``.
_FUNCTION = re.compile(r"^local function (\w+)(\(.*\n(?: .*\n|\n)*end)$", re.MULTILINE)
#: A name in capitals for a whole number or a string. Its value is put in its place, because Lua
#: allocates memory in each run for every variable that a function shares with the top level.
_CONSTANT = re.compile(rf"^local ([A-Z_]+) = (\d+|{_STRING})$", re.MULTILINE)


def text_of(name: str, package: str = __package__) -> str:
    """The source that Redis runs for a script: ``_prelude.lua``, then the files that the script
    includes, then its own file. The line number in a script's error counts the lines of this."""
    own = _read(name, package)
    if name == "epoch":  # The prelude stops unless the epoch is right, and this script creates it.
        return _without_comments(own)
    included = "\n".join([_read("_prelude", package), *_includes_of(own, package)])
    return _defining_on_first_use(_without_comments(included), _without_comments(own))


def _read(name: str, package: str) -> str:
    return (files(package) / "lua" / f"{name}.lua").read_text(encoding="utf-8")


def _includes_of(text: str, package: str) -> Iterator[str]:
    """Yields the text of each file that ``text`` names in an ``--include`` line, each after the
    files that it includes itself."""
    for name in " ".join(_INCLUDE.findall(text)).split():
        yield from _includes_of(included := _read(f"_{name}", package), package)
        yield included


def _without_comments(text: str) -> str:
    return _STRING_OR_COMMENT.sub(r"\1", text)


def _defining_on_first_use(included: str, own: str) -> str:
    """Joins the two texts, with the included functions moved into the ``__index`` of the table
    ``functions``. Lua calls that when a number is looked up which the table does not have yet."""
    functions = dict(_FUNCTION.findall(included))
    in_place_of = {name: f"functions[{number}]" for number, name in enumerate(functions, 1)}
    in_place_of |= {name: f"({value})" for name, value in _CONSTANT.findall(included)}
    parts = (
        # The nils make Lua allocate the table at its full size, which is cheaper than growing it.
        f"local functions = {{{'nil, ' * len(functions)}}}",
        _CONSTANT.sub("", _FUNCTION.sub("", included)),
        "setmetatable(functions, {__index = function(_, number)",
        _define_by_number(list(enumerate(functions.values(), 1))),
        "return functions[number] end})",
        own,
    )
    text = _WORD.sub(lambda word: in_place_of.get(word[0], word[0]), "\n".join(parts))
    return re.sub(r"\n+", "\n", text)


def _define_by_number(functions: Sequence[tuple[int, str]]) -> str:
    """Lua that finds ``number`` among these functions by a binary search, and defines that one."""
    middle = len(functions) // 2
    number, text = functions[middle]
    if len(functions) == 1:
        return f"functions[{number}] = function{text}"
    lower, upper = _define_by_number(functions[:middle]), _define_by_number(functions[middle:])
    return f"if number < {number} then\n{lower}\nelse\n{upper}\nend"
