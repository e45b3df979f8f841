"""Reads the source of transformers' own classes: their loops over layers, residual additions and rotary calls.

A layer's forward is too varied to trace, with its caches and options. So it keeps its own code, in which

    x = residual + x                            x, normed = self._add(residual, x, self.norm)
    y = self.norm(x)                  become    y = self.norm(x) if normed is None else normed
    apply_rotary_pos_emb(q, k, ...)             self._rotate(apply_rotary_pos_emb, None, q, k, ...)

For decoding, projections of one input become one call, and `_rotate` is told of a cache update that follows.
"""

import ast
import copy
import dis
import functools
import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterator
from tokenize import TokenError
from types import CodeType
from typing import Any, NamedTuple

ROTARY = "apply_rotary_pos_emb"


class Loop(NamedTuple):
    layers: str  # the attribute that it runs over
    is_bare: bool  # It does nothing but hand each layer's result to the next.
    then: str  # the attribute that is called on its result next, or ""


class Rewritten(NamedTuple):
    forward: Callable[..., Any]
    first_norm: str  # the attribute that is applied to the input before anything else, or ""


def parameter_names(kind: Any) -> tuple[str, ...]:
    """Those of the forward's parameters that can be given by position."""
    function = kind.forward
    while hasattr(function, "__wrapped__"):  # `inspect.unwrap`, in a form that `torch.compile` follows.
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    return () if code is None else code.co_varnames[1 : code.co_argcount]


def named_arguments(kind: type, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(parameter_names(kind), args, strict=False)) | keywords


def fingerprint(kind: type) -> tuple[Any, ...]:
    """Equal for classes whose methods have the same code, as the library's many copies of a layer do."""
    methods = {name: inspect.unwrap(method) for name, method in vars(kind).items() if inspect.isfunction(method)}
    return tuple(_instructions(method.__code__) for name, method in methods.items() if not name.startswith("__"))


@functools.cache
def _instructions(code: CodeType) -> tuple[Any, ...]:
    steps = tuple((step.opname, step.argval) for step in dis.get_instructions(code))
    return code.co_name, code.co_varnames[: code.co_argcount], steps


@functools.cache
def _parse(code: CodeType) -> Any:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError, TokenError):
        return None
    definition = ast.increment_lineno(tree, code.co_firstlineno - 1).body[0]
    return definition if isinstance(definition, ast.FunctionDef) and definition.name == code.co_name else None


def _code(kind: Any) -> CodeType:
    return inspect.unwrap(kind.forward).__code__


def _called_attribute(node: ast.AST) -> str:
    """`name`, for `self.name(one_argument)`."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), name), [ast.Name() | ast.BinOp(op=ast.Add())], []):
            return name
    return ""


def find_loop(kind: type, containers: list[str]) -> Loop | None:
    """The forward's one loop over any of these attributes."""
    if not set(containers) & set(_code(kind).co_names) or (definition := _parse(_code(kind))) is None:
        return None
    loops = [
        (index, part.attr)
        for index, statement in enumerate(definition.body)
        if isinstance(statement, ast.For)
        for part in ast.walk(statement.iter)
        if isinstance(part, ast.Attribute) and part.attr in containers
    ]
    if len(loops) != 1:
        return None
    ((index, name),) = loops
    body, after = definition.body[index].body, definition.body[index + 1]
    calls = sum(isinstance(node, ast.Call) for statement in body for node in ast.walk(statement))
    is_bare = calls == 1 and all(type(line) is ast.Assign and type(line.targets[0]) is ast.Name for line in body)
    return Loop(name, is_bare, _called_attribute(after.value) if isinstance(after, ast.Assign) else "")


def rewrite(kind: Any, norms: frozenset[str], linears: frozenset[str], rotates: bool) -> Rewritten | None:
    """None if there is nothing to fuse. `norms` and `linears` are the attributes that hold one."""
    function = inspect.unwrap(kind.forward)
    is_worth_it = rotates or norms & set(function.__code__.co_names)
    return _rewrite(function, norms, linears, rotates) if is_worth_it else None


@functools.cache
def _rewrite(function: Any, norms: frozenset[str], linears: frozenset[str], rotates: bool) -> Rewritten | None:
    code = function.__code__
    if code.co_freevars or code.co_argcount < 2 or (original := _parse(code)) is None:
        return None
    definition = copy.deepcopy(original)
    definition.decorator_list = [x for x in definition.decorator_list if "auto_docstring" not in ast.unparse(x)]
    again = inspect.unwrap(_define(definition, function)).__code__
    if (again.co_names, again.co_varnames) != (code.co_names, code.co_varnames):
        return None  # The file has changed since it was imported.
    before = ast.dump(definition)
    first_norm = _fuse_additions(definition, norms, code.co_varnames[1])
    if rotates:
        _fuse_rotary(definition)
    if "update" in code.co_names:  # It fills a cache.
        _join_projections(definition, linears, code.co_varnames[1])
    if rotates:  # It is rewritten anyway.
        _route_projections(definition, linears)
    return None if ast.dump(definition) == before else Rewritten(_define(definition, function), first_norm)


def _define(definition: ast.FunctionDef, like: Any) -> Any:
    """With the library's own globals, so that a patch on one of them is followed, and with its decorators."""
    module, made = ast.fix_missing_locations(ast.Module([definition], [])), dict[str, Any]()
    exec(compile(module, like.__code__.co_filename, "exec", dont_inherit=True), like.__globals__, made)
    return made[definition.name]


def _expression(text: str, at: ast.AST) -> Any:
    """A traceback then shows the library's own line."""
    expression = ast.parse(text, mode="eval").body
    for node in ast.walk(expression):
        ast.copy_location(node, at)
    return expression


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """In the order of the text, with the branches of each `if` in its place."""
    for statement in body:
        yield from _statements(statement.body + statement.orelse) if isinstance(statement, ast.If) else [statement]


def _next_use(name: str, statements: list[ast.stmt]) -> ast.stmt | None:
    """The first statement that does more with this variable than give it a second name."""
    names = {name}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(alias)], ast.Name(value)) if value in names:
                names.add(alias)
            case _ if any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(statement)):
                return statement
    return None


def _replace(statement: ast.stmt, call: ast.Call, text: str) -> None:
    class Replacer(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> Any:
            return _expression(text, call) if node is call else self.generic_visit(node)

    Replacer().visit(statement)


def _fuse_additions(definition: ast.FunctionDef, norms: frozenset[str], given: str) -> str:
    """Rewrites in place. Returns the norm that is applied first to the argument `given`, or ""."""
    statements = list(_statements(definition.body))

    def norm_of(name: str, start: int) -> tuple[Any, Any]:
        """The statement and the call in it that always normalise this variable next."""
        statement = _next_use(name, statements[start:])
        if statement not in definition.body or not isinstance(statement, ast.Assign | ast.Return):
            return statement, None
        calls: list[Any] = [node for node in ast.walk(statement) if _called_attribute(node) in norms]
        return statement, next((call for call in calls if getattr(call.args[0], "id", "") == name), None)

    first_use, first = norm_of(given, 0)
    sums = {line: norm_of(name, i + 1) for i, line in enumerate(statements) if (name := _sum_assigned(line))}
    if first is not None:
        _replace(first_use, first, f"self._normalize({ast.unparse(first.func)}, {given})")
    for statement in statements:
        for call in [node for node in ast.walk(statement) if _called_attribute(node) in norms]:
            match call:
                case ast.Call(norm, [ast.BinOp(left, ast.Add(), right)]):
                    _replace(
                        statement, call, f"self._add_normalize({', '.join(map(ast.unparse, (left, right, norm)))})"
                    )
    for index, (line, (use, call)) in enumerate(sums.items()):
        _fuse_sum(definition, line, use, call, f"_normed_{index}")
    return _called_attribute(first) if first is not None else ""


def _sum_assigned(statement: ast.stmt) -> str:
    match statement:
        case ast.Assign([ast.Name(name)], ast.BinOp(op=ast.Add())):
            return name
    return ""


def _fuse_sum(definition: ast.FunctionDef, line: Any, use: Any, call: Any, normed: str) -> None:
    terms, name = f"{ast.unparse(line.value.left)}, {ast.unparse(line.value.right)}", line.targets[0].id
    if call is not None:
        line.value = _expression(f"self._add({terms}, {ast.unparse(call.func)})", line)
        line.targets = [ast.Tuple([line.targets[0], ast.Name(normed, ast.Store())], ast.Store())]
        _replace(use, call, f"({ast.unparse(call)} if {normed} is None else {normed})")
        definition.body.insert(0, ast.Assign([ast.Name(normed, ast.Store())], ast.Constant(None)))
    elif isinstance(use, ast.Return) and getattr(use.value, "id", "") == name:
        line.value = _expression(f"self._add_last({terms})", line)


def _fuse_rotary(definition: ast.FunctionDef) -> None:
    updates = {line: _cache_update(line, after) for line, after in itertools.pairwise(definition.body)}
    for line in definition.body:
        for node in list(ast.walk(line)):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == ROTARY:
                update = _expression(updates.get(line) or "None", node)
                node.func, node.args = _expression("self._rotate", node), [node.func, update, *node.args]


def _cache_update(line: ast.stmt, after: ast.stmt) -> str:
    """`(cache, values, layer)`, if this line's second result goes straight into a cache's `update`."""
    match line, after:
        case (
            ast.Assign([ast.Tuple([_, ast.Name(rotated)])], ast.Call(ast.Name())),
            ast.If(
                ast.Compare(ast.Name(tested), [ast.IsNot()], [ast.Constant(None)]),
                [
                    ast.Assign(
                        _,
                        ast.Call(
                            ast.Attribute(ast.Name(cache), "update"), [ast.Name(keys), ast.Name(values), layer, *_]
                        ),
                    )
                ],
            ),
        ) if tested == cache and rotated == keys:
            return f"({cache}, {values}, {ast.unparse(layer)})"
    return ""


def _route_projections(definition: ast.FunctionDef, linears: frozenset[str]) -> None:
    """Each call of a Linear goes through `_project`, which can fuse an adapter on it."""
    calls: list[Any] = [node for node in ast.walk(definition) if _called_attribute(node) in linears]
    for call in calls:
        call.func, call.args = _expression("self._project", call), [call.func, *call.args]


def _join_projections(definition: ast.FunctionDef, linears: frozenset[str], given: str) -> None:
    """Up to three Linears that are always applied to the argument `given`, before anything assigns to it."""
    calls: list[tuple[ast.stmt, Any]] = []
    for line in definition.body:
        nodes = list(ast.walk(line))
        if any(isinstance(x, ast.Name) and x.id == given and not isinstance(x.ctx, ast.Load) for x in nodes):
            break
        if isinstance(line, ast.Assign) and not any(isinstance(x, ast.IfExp | ast.BoolOp) for x in nodes):
            found: list[Any] = [x for x in nodes if _called_attribute(x) in linears]
            calls += [(line, x) for x in found if getattr(x.args[0], "id", "") == given]
    if len(calls := calls[:3]) < 2:
        return
    value = _expression(f"self._project_each({given}, {', '.join(ast.unparse(x.func) for _, x in calls)})", calls[0][0])
    definition.body.insert(definition.body.index(calls[0][0]), ast.Assign([ast.Name("_projected", ast.Store())], value))
    for index, (line, call) in enumerate(calls):
        _replace(line, call, f"({ast.unparse(call)} if _projected is None else _projected[{index}])")
