"""Finds where the package reaches into another library: private names, and assigned attributes.

It reads source and knows no types, so it goes by names. A name is the package's own if one of the
package's classes declares it. So it cannot see:

- another library's name that is spelled like a field of one of the package's classes;
- a subclass or a mixin that overrides a private method, or assigns to its own ``self`` or ``cls``;
- a name that is computed, a ``__dunder__`` name, or one that is undocumented but looks public;
- a change made by calling a method of another library's object, such as ``table.update()``.
"""

import ast
import re

PRIVATE = re.compile(r"_[a-z]\w*")
#: Python documents these, in spite of the underscore.
DOCUMENTED = {"_asdict", "_replace", "_fields", "_make", "_thread"}
#: These look public, but their libraries do not document them.
UNDOCUMENTED = {"receivers"}
#: An attribute that starts so is added to another library's object, and replaces nothing.
OWN_PREFIX = "singleton_"
LOOK_UP = re.compile(r"(.*\.)?((get|has|set|del)attr|getattr_static|attrgetter|get|pop)")
ASSIGN = re.compile(r"(set|del)attr|(mock\.)?patch(\.\w+)?|vars\(.*\)\.(update|setdefault)")


def _is_own_object(node):
    return ast.unparse(node) in ("self", "cls", "super()", "vars(self)", "type(self)")


def _class_fields(tree):
    for cls in ast.walk(tree):
        for node in cls.body if isinstance(cls, ast.ClassDef) else ():
            targets = [node.target] if isinstance(node, ast.AnnAssign) else []
            for target in getattr(node, "targets", targets):
                yield from (each.id for each in ast.walk(target) if isinstance(each, ast.Name))


def _instance_fields(tree):
    for node in ast.walk(tree):
        is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_assigned and _is_own_object(node.value):
            yield node.attr


def _methods(tree):
    functions = (ast.FunctionDef, ast.AsyncFunctionDef)
    return (node.name for node in ast.walk(tree) if isinstance(node, functions))


def _foreign_imports(tree):
    """Yields each import's line, its dotted name, and the name that it binds."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            for alias in node.names:
                dotted = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                yield node.lineno, dotted, alias.asname or alias.name.partition(".")[0]


def _root(node):
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return getattr(node, "id", None)


def _texts(nodes):
    return [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]


def _names_in_strings(node):
    """The strings by which this node may name an attribute."""
    if isinstance(node, ast.Call) and LOOK_UP.fullmatch(ast.unparse(node.func)):
        return _texts(node.args)
    if isinstance(node, ast.Compare):
        return _texts([node.left])
    return _texts([node.slice]) if isinstance(node, ast.Subscript) else []


class Finder:
    """``sources`` are the package's own modules, whose classes tell which names are its own."""

    def __init__(self, sources):
        trees = [ast.parse(source) for source in sources]
        self._class_fields = {name for tree in trees for name in _class_fields(tree)}
        self._fields = self._class_fields.union(*map(_instance_fields, trees))
        self._members = self._fields.union(*map(_methods, trees))

    def private_names(self, source):
        """Yields the line and the name of each use of another library's private name."""
        tree = ast.parse(source)
        # One object uses another's private field only within a module, or if a class declares it.
        of_any_object = self._class_fields.union(_class_fields(tree), _instance_fields(tree))
        of_own_object = self._members.union(of_any_object, _methods(tree))
        uses = [
            (line, part, ()) for line, name, _ in _foreign_imports(tree) for part in name.split(".")
        ]
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                own = of_own_object if _is_own_object(node.value) else of_any_object
                uses.append((node.lineno, node.attr, own))
            own = (
                of_own_object if _names_in_strings(node) and _is_about_self(node) else of_any_object
            )
            uses += [(node.lineno, name, own) for name in _names_in_strings(node)]
        for line, name, own in uses:
            is_private = PRIVATE.fullmatch(name) and name not in DOCUMENTED
            if (is_private and name not in own) or name in UNDOCUMENTED:
                yield line, name

    def assignments(self, source):
        """Yields the line and the target of each assignment to another library's object."""
        tree = ast.parse(source)
        imported = {bound for _, _, bound in _foreign_imports(tree)}
        fields = self._fields.union(_class_fields(tree), _instance_fields(tree))
        for node in ast.walk(tree):
            is_target = isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))
            if isinstance(node, ast.Attribute) and is_target and not _is_own_object(node.value):
                is_own = node.attr in fields or node.attr.startswith(OWN_PREFIX)
                if _root(node) in imported or not is_own:
                    yield node.lineno, ast.unparse(node)
            elif isinstance(node, ast.Subscript) and is_target and not _is_own_object(node.value):
                is_imported = isinstance(node.value, ast.Attribute) and _root(node) in imported
                if is_imported or re.search(r"^vars\(|__dict__$", ast.unparse(node.value)):
                    yield node.lineno, ast.unparse(node)
            elif isinstance(node, ast.Call) and ASSIGN.fullmatch(ast.unparse(node.func)):
                adds_own = any(text.startswith(OWN_PREFIX) for text in _texts(node.args))
                if not (adds_own or _is_about_self(node)):
                    yield node.lineno, ast.unparse(node).partition(",")[0]


def _is_about_self(node):
    return re.search(r"\((self|cls)[,)]|self\.__dict__", ast.unparse(node)) is not None
