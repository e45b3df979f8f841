"""Finds out which padded positions of each stack's output the rest of the model reads.

It follows the output through the source code of the model's methods, along every branch, and runs none of it. Padding
may be dropped if the output only meets operations that work on each position alone, until it is masked with the
stack's own padding mask, indexed at one end, or returned to the caller. Anything else may read every position.
"""

import ast
import inspect
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import reduce
from tokenize import TokenError
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from fusedformer.kernels.runtime.compat import COMPILED_CHILD, children_of
from fusedformer.layer.plain import hooks_of, is_plain
from fusedformer.layer.weights import why_norm_is_called
from fusedformer.nn.dropin import DropIn
from fusedformer.nn.padding import Reads
from fusedformer.nn.stack import why_children_are_called, why_final_norm_is_called, why_layers_are_called

_ENCODERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)
_DECODERS = (nn.TransformerDecoder, nn.TransformerDecoderLayer)
_POSITIONWISE_MODULES = (nn.Linear, nn.Dropout, nn.Identity, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)
_CASTS = {"to", "type_as", "float", "half", "bfloat16", "double", "contiguous", "clone", "detach"}
_POSITIONWISE = _CASTS | {"relu", "gelu", "silu", "tanh", "sigmoid", "dropout", "linear"}
_KEEP_A_MASK = _CASTS | {"bool", "int", "long", "unsqueeze", "expand", "expand_as", "view", "t", "transpose"}
_METADATA = {"shape", "size", "dim", "ndim", "dtype", "device"}
_COMPARISONS = {ast.NotEq: ("!=", False), ast.Eq: ("!=", True), ast.Lt: ("<", False), ast.GtE: ("<", True)}
_COMPARISONS |= {ast.Gt: (">", False), ast.LtE: (">", True)}
_MAX_DEPTH = 12  # of calls within calls


class Value(NamedTuple):
    """What is known about the result of an expression."""

    name: Hashable  # equal for equal values, apart from their shape, their dtype and `negated`
    negated: bool = False
    callees: tuple[Any, ...] = ()  # the modules or methods of the model that it may be
    stacks: frozenset[nn.Module] = frozenset()  # those whose padded positions it holds
    axis: int | None = None  # of those positions. None inside a container
    masks: tuple["Value", ...] = ()  # that the stacks were given: the padding, then the attention mask

    def __invert__(self) -> "Value":
        return Value(self.name, not self.negated)


_NONE = Value(("constant", None))


def find_reads(model: nn.Module, stacks: list[nn.Module]) -> dict[nn.Module, Reads]:
    """What `model` reads of the padding of each of these stacks and lone layers."""
    reader = _Reader(stacks)
    reader.enter(model)
    inside = {module for stack in stacks for module in stack.modules()}
    if any(
        isinstance(module, _DECODERS) or (isinstance(module, nn.MultiheadAttention) and module not in inside)
        for module in model.modules()
    ):  # The caller may hand the memory over, as translation loops do, so no source code shows it.
        encoders = [stack for stack in stacks if isinstance(stack, _ENCODERS)]
        reader.mark(encoders, everything="cross-attention may read its padded positions")
    reader.mark(set(stacks) - reader.called, everything="the code that reads its output could not be followed")
    return reader.reads


def _unknown() -> Value:
    return Value(object())


def _literal(node: ast.AST | None) -> Any:
    try:
        return ast.literal_eval(node)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return node


class _Reader:
    """An abstract interpreter: it walks statements as Python would, with a `Value` in place of each object."""

    def __init__(self, stacks: list[Any]) -> None:
        self.reads: dict[nn.Module, Reads] = {stack: type(stack).reads for stack in stacks}
        self.called: set[nn.Module] = set()
        self.variables: dict[str, Value] = {}
        self.returned: list[Value] = []
        self.place, self.depth = "the model", 0

    def mark(self, stacks: Iterable[nn.Module], **fields: Any) -> None:
        for stack in stacks:
            if stack in self.reads and not self.reads[stack].everything:
                self.reads[stack] = self.reads[stack]._replace(**fields)

    def escape(self, *values: Value) -> Value:
        """The values go into code that may do anything with them."""
        for value in values:
            held = [module for callee in value.callees for module in getattr(callee, "__self__", callee).modules()]
            self.mark([*value.stacks, *held], everything=f"{self.place} may read its padded positions")
        return _unknown()

    def join(self, first: Value, second: Value) -> Value:
        """A value that is one of the two, or that combines them position by position."""
        if first == second or _NONE in (first, second):
            return second if first == _NONE else first
        if first.stacks and second.stacks and (first.axis, first.masks) != (second.axis, second.masks):
            return self.escape(first, second)
        callees, stacks = tuple(dict.fromkeys(first.callees + second.callees)), first.stacks | second.stacks
        return (first if first.stacks else second)._replace(name=object(), callees=callees, stacks=stacks)

    # Modules and methods

    def enter(self, model: Any) -> None:
        """Follow each method that the caller can use."""
        is_parallel = isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel))
        if is_parallel or COMPILED_CHILD in children_of(model):
            self.enter(next(model.children()))
        elif type(model).forward is nn.Module.forward:  # a container, whose children the caller calls
            for child in model.children():
                self.enter(child)
        else:
            self.run_module(model, [], None)
        for name, method in () if type(model).__module__.startswith("torch.") else vars(type(model)).items():
            if type(method) is FunctionType and name != "forward" and not name.startswith("_"):
                self.run_method(MethodType(method, model), [], None)

    def call(self, callee: Any, args: list[Value], keywords: dict[str, Value]) -> Value:
        if isinstance(callee, MethodType):
            return self.run_method(callee, args, keywords)
        if hooks_of(callee) or "forward" in vars(callee):
            return self.escape(Value(None, callees=(callee,)), *args, *keywords.values())
        return self.run_module(callee, args, keywords)

    def run_module(self, module: Any, args: list[Value], keywords: dict[str, Value] | None) -> Value:
        """Without `keywords`, the caller is the user and the arguments are unknown."""
        if DropIn in type(module).__bases__ and not isinstance(module, nn.MultiheadAttention):
            return self.run_stack(module, self.bind(module.forward, args, keywords))
        if len(args) == 1 and (is_plain(module, _POSITIONWISE_MODULES) or not why_norm_is_called(module)):
            return self.join(args[0], _unknown())
        if type(module).forward is nn.Sequential.forward:
            return reduce(lambda x, child: self.call(child, [x], {}), module, args[0] if args else _unknown())
        return self.run_method(MethodType(type(module).forward, module), args, keywords)

    def run_stack(self, module: Any, given: dict[str, Value] | None) -> Value:
        stack = module.decoder if isinstance(module, nn.Transformer) else module
        if given is None or stack not in self.reads:
            return self.escape(Value(None, callees=(module,)), *(given or {}).values())
        side = "src" if isinstance(stack, _ENCODERS) else "tgt"
        x, masks = given.pop(side), (given[f"{side}_key_padding_mask"], given.get("mask") or given[f"{side}_mask"])
        self.escape(*given.values())
        layers = getattr(stack, "layers", [stack])
        mixes = why_children_are_called(stack) if layers == [stack] else why_layers_are_called(layers, stack.layer_kind)
        batch_first = getattr(getattr(layers[0] if len(layers) else None, "self_attn", None), "batch_first", None)
        axis = None if batch_first is None else int(batch_first)
        if mixes or why_final_norm_is_called(stack) or (x.axis, x.masks) != (axis, masks):
            x = self.escape(x)
        self.mark(x.stacks, by_layers=True)
        self.called.add(stack)
        return Value(object(), stacks=x.stacks | {stack}, axis=axis, masks=masks)

    def bind(self, method: Any, args: list[Value], keywords: dict[str, Value] | None) -> dict[str, Value] | None:
        """The value of each parameter, or None if the arguments cannot be matched to them."""
        with suppress(TypeError, ValueError):
            signature = inspect.signature(method)
            given = {} if keywords is None else signature.bind(*args, **keywords).arguments
            if all(type(value) is Value for value in given.values()):
                return {
                    name: given.get(name, _NONE if keywords is not None and each.default is None else _unknown())
                    for name, each in signature.parameters.items()
                }
        self.escape(*args, *(keywords or {}).values())
        return None

    def run_method(self, method: Any, args: list[Value], keywords: dict[str, Value] | None) -> Value:
        owner, inputs = Value(None, callees=(method.__self__,)), [*args, *(keywords or {}).values()]
        if self.reads.keys().isdisjoint(method.__self__.modules()) and not any(x.stacks or x.callees for x in inputs):
            return _unknown()
        definition, variables = _definition(method), self.bind(method, args, keywords)
        if definition is None or variables is None or self.depth == _MAX_DEPTH:
            return self.escape(owner, *inputs)
        outer = self.variables, self.returned, self.place
        self.variables, self.returned = variables | {definition.args.args[0].arg: owner}, []
        self.depth += 1
        self.run(definition.body)
        if keywords is None:  # What reaches the user needs no joining.
            self.returned = []
        result = reduce(self.join, self.returned, _NONE)
        self.variables, self.returned, self.place = outer
        self.depth -= 1
        return result

    # Statements

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.place = f"`{ast.unparse(statement).splitlines()[0]}`"
            match statement:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self.assign(target, self.value(value))
                case ast.AugAssign(target, operator, value):
                    self.assign(target, self.value(ast.BinOp(target, operator, value)))
                case ast.Return(ast.expr() as value):
                    self.returned.append(self.value(value))
                case ast.If(test, body, otherwise):
                    self.escape(self.value(test))
                    self.run_either(body, otherwise)
                case ast.For(target, iterable, body, []):
                    self.run_loop(target, iterable, body)
                case ast.With(items, body):
                    for item in items:
                        self.escape_from(item)
                    self.run(body)
                case ast.Expr(value):
                    self.value(value)
                case ast.Break() | ast.Continue():
                    self.escape(*(value for value in self.variables.values() if value.stacks))
                case _:
                    self.escape_from(statement)

    def run_either(self, *branches: list[ast.stmt]) -> None:
        before, after = self.variables, dict[str, Value]()
        for branch in branches:
            self.variables = dict(before)
            self.run(branch)
            after |= {name: self.join(after.get(name, _NONE), value) for name, value in self.variables.items()}
        self.variables = after

    def run_loop(self, target: ast.expr, iterable: ast.expr, body: list[ast.stmt]) -> None:
        match target, iterable:
            case ast.Tuple([counter, target]), ast.Call(ast.Name("enumerate"), [iterable]):
                self.assign(counter, _unknown())
        items = self.any_item(self.value(iterable))
        for _ in range(3):  # Later rounds see what the earlier ones left in the variables.
            self.assign(target, items._replace(name=object()))
            self.run_either(body, [])

    def assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
            return
        self.escape(value)
        if isinstance(target, ast.Subscript):  # It is changed in place.
            self.assign(target.value, self.escape(self.value(target.value)))
        for part in getattr(target, "elts", ()):
            self.assign(part, _unknown())

    def escape_from(self, node: ast.AST) -> Value:
        """Stands in for any construct that is not understood."""
        for child in ast.iter_child_nodes(node):
            if isinstance(getattr(child, "ctx", None), ast.Store):
                self.assign(child, self.escape(self.value(child)))  # type: ignore[arg-type]
            else:
                self.escape(self.value(child) if isinstance(child, ast.expr) else self.escape_from(child))
        return _unknown()

    # Expressions

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(constant):
                return Value(("constant", constant))
            case ast.Name(name):
                return self.variables.get(name, Value(("global", name)))
            case ast.Attribute(owner, name):
                return self.attribute(self.value(owner), name)
            case ast.Subscript(owner, index):
                return self.item(self.value(owner), index)
            case ast.Call():
                return self.result(node)
            case ast.IfExp(test, first, second):
                self.escape(self.value(test))
                return self.join(self.value(first), self.value(second))
            case ast.UnaryOp(ast.Invert(), operand) | ast.BinOp(ast.Constant(1), ast.Sub(), operand):
                return self.join(x, _unknown()) if (x := self.value(operand)).stacks else ~x
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as operator, right):
                x, y = self.value(left), self.value(right)
                if isinstance(operator, ast.Mult) and (x.masks[:1] == (~y,) or y.masks[:1] == (~x,)):
                    return _unknown()
                return self.join(self.join(x, y), _unknown())
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant()]):
                self.value(left)
                return _unknown()
            case ast.Compare(left, [operator], [right]) if type(operator) in _COMPARISONS:
                x, y, (sign, negated) = self.value(left), self.value(right), _COMPARISONS[type(operator)]
                self.escape(x, y)
                truth = Value(x.name, x.negated) if (sign, y.name) == ("!=", ("constant", 0)) else Value((sign, x, y))
                return ~truth if negated else truth
            case ast.Tuple(parts) | ast.List(parts) | ast.Dict(_, parts):
                values = [self.value(part) for part in parts]
                self.escape(*(value for value in values if value.callees))
                return Value(object(), stacks=frozenset().union(*(value.stacks for value in values)))
        return self.escape_from(node)

    def attribute(self, owner: Value, name: str) -> Value:
        if owner.stacks:
            return _unknown() if name in _METADATA else self.escape(owner)
        callees = []
        for module in owner.callees:
            if name == "forward" or isinstance(module, MethodType):
                callees.append(module)
            elif children_of(module).get(name) is not None:
                callees.append(children_of(module)[name])
            elif type(found := inspect.getattr_static(module, name, None)) is FunctionType and name not in vars(module):
                callees += [] if hasattr(nn.Module, name) else [MethodType(found, module)]
        return owner if name == "T" else Value((owner.name, owner.callees, name), callees=tuple(callees))

    def any_item(self, owner: Value) -> Value:
        if owner.callees and all(type(each) in (nn.ModuleList, nn.Sequential) for each in owner.callees):
            return Value(object(), callees=tuple(child for each in owner.callees for child in each))
        return self.escape(owner)

    def item(self, owner: Value, index: ast.expr) -> Value:
        parts = index.elts if isinstance(index, ast.Tuple) else [index]
        chosen = [self.value(part) for part in parts]
        self.escape(*chosen)
        if owner.callees:
            return owner if isinstance(index, ast.Slice) else self.any_item(owner)
        if not owner.stacks:
            return owner if all(ast.unparse(part) in (":", "...", "None") for part in parts) else _unknown()
        if owner.masks[:1] == (~chosen[0],):
            return _unknown()
        texts = [*map(ast.unparse, parts), ":"]
        if owner.axis is not None and texts[: owner.axis] == [":"] * owner.axis:
            if texts[owner.axis] in ("0", ":1", "0:1", "-1", "-1:"):
                self.mark(owner.stacks, **{"last" if texts[owner.axis].startswith("-") else "first": True})
                return _unknown()
        return self.escape(owner)

    def result(self, call: ast.Call) -> Value:
        function = call.func
        if isinstance(function, ast.Name) and function.id == "super":
            return self.escape(*self.variables.values())
        if any(isinstance(arg, ast.Starred) for arg in call.args) or any(each.arg is None for each in call.keywords):
            return self.escape_from(call)
        args = [self.value(arg) for arg in call.args]
        keywords = {str(each.arg): self.value(each.value) for each in call.keywords}
        if not isinstance(function, ast.Attribute):
            callee = self.value(function)
        elif (owner := self.value(function.value)).callees:
            callee = self.attribute(owner, function.attr)
        else:
            nodes = [*call.args, *(each.value for each in call.keywords)]
            if function.attr.endswith("_"):  # It is changed in place.
                self.assign(function.value, self.escape(owner))
            if ast.unparse(function.value) in ("torch", "F", "nn.functional", "torch.nn.functional") and args:
                owner, args, nodes = args[0], args[1:], nodes[1:]
            return self.tensor_method(function.attr, owner, [*args, *keywords.values()], list(map(_literal, nodes)))
        if not callee.callees:
            return self.escape(callee, *args, *keywords.values())
        return reduce(self.join, [self.call(each, args, keywords) for each in callee.callees])

    def tensor_method(self, name: str, x: Value, args: list[Value], literals: list[Any]) -> Value:
        self.escape(*args)
        if name in _METADATA:
            return _unknown()
        if not x.stacks and not x.callees:
            return x if name in _KEEP_A_MASK else ~x if name == "logical_not" else _unknown()
        if x.axis is None:
            return self.escape(x)
        if name in _POSITIONWISE or (name in ("softmax", "log_softmax") and literals[:1] == [-1]):
            return x
        if (name, literals) in (("transpose", [0, 1]), ("transpose", [1, 0]), ("permute", [1, 0, 2])):
            return x._replace(axis=1 - x.axis)
        return _unknown() if name == "masked_fill" and tuple(args[:1]) == x.masks[:1] else self.escape(x)


def _definition(method: Any) -> ast.FunctionDef | None:
    """The syntax tree of a method, if its source is at hand and no decorator but PyTorch's stands in between."""
    function = method.__func__
    while hasattr(function, "__wrapped__"):
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."):
            return None
        function = function.__wrapped__
    try:
        source = inspect.getsource(function)
        tree: Any = ast.parse(f"if True:\n{source}").body[0] if source[0].isspace() else ast.parse(source)
    except (OSError, TypeError, SyntaxError, TokenError):  # The file may have changed, or hold no Python.
        return None
    definition = tree.body[0]
    return definition if isinstance(definition, ast.FunctionDef) and definition.args.args else None
