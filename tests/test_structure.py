"""The rules of docs/architecture.md that a program can check."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {"transformer": "fusedformer", "kernels": "fusedformer.kernels", "benchmarks": "fusedformer.benchmarks"}
FILES = {
    ".".join((package, *path.relative_to(ROOT / folder).with_suffix("").parts)).removesuffix(".__init__"): path
    for folder, package in PACKAGES.items()
    for path in (ROOT / folder).rglob("*.py")
}
TREES = {name: ast.parse(path.read_text()) for name, path in FILES.items()}


def imports_of(name):
    """Our modules that this one imports, inside functions too."""
    package = name if FILES[name].name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            named = (f"{source}.{alias.name}" for alias in node.names)
            yield from filter(FILES.__contains__, (each if each in FILES else source for each in named))


def folder_of(name):
    """A top-level module stands for itself."""
    parts = name.split(".")
    return ".".join(parts[:3] if parts[1:2] in (["kernels"], ["benchmarks"]) else parts[:2])


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter({name: set(imports_of(name)) for name in FILES}).prepare()


def test_no_folders_import_each_other():
    graph = {}
    for name in FILES:
        graph.setdefault(folder_of(name), set()).update({*map(folder_of, imports_of(name))} - {folder_of(name)})
    graphlib.TopologicalSorter(graph).prepare()
    for folder, used in graph.items():
        assert ".kernels." not in folder or all(".kernels." in each for each in used), folder


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w+|_[A-Z]", name) and name not in ("_replace", "_asdict", "_make", "_fields")


def test_other_libraries_private_names_stand_in_compat_alone():
    nodes = [(name, node) for name, tree in TREES.items() if not name.endswith(".compat") for node in ast.walk(tree)]
    ours = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    stored = [node for _, node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    ours |= {node.id for node in stored if isinstance(node, ast.Name)}
    ours |= {node.attr for node in stored if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
    ours |= {"_sa_block", "_mha_block", "_ff_block"}  # The drop-in layers inherit these.
    found = set()
    for name, node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours:
            found.add(f"{name}: {node.attr}")
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
            found |= {f"{name}: {path}" for path in paths if any(map(is_private, path.split(".")))}
    assert not found


def test_every_kernel_says_what_it_computes_and_on_which_shapes():
    source = "".join(path.read_text() for name, path in FILES.items() if ".kernels." in name)
    launched = set(re.findall(r"\blaunch(?:_gemm)?\(\s*(\w+),", source)) - {"kernel", "self", "this"}
    nodes = (node for tree in TREES.values() for node in tree.body if isinstance(node, ast.FunctionDef))
    docstrings = {node.name: ast.get_docstring(node) for node in nodes if node.decorator_list and node.name in launched}
    assert len(docstrings) == len(launched) > 20
    assert [name for name, text in docstrings.items() if "[" not in (text or "")] == []


def test_the_file_map_names_every_file():
    text = (ROOT / "docs/architecture.md").read_text()
    assert [str(path) for path in FILES.values() if path.name != "__init__.py" and path.stem not in text] == []


WITHOUT = """
import sys, torch, torch._dynamo, triton.compiler
hidden = []
for path in sys.argv[1:]:
    owner, _, name = path.rpartition(".")
    owner = eval(owner)
    hidden += [(owner, name, getattr(owner, name))] if hasattr(owner, name) else []
for owner, name, _ in hidden:
    delattr(owner, name)
import fusedformer as ff
for owner, name, value in hidden:  # PyTorch and Triton still need them.
    setattr(owner, name, value)
from fusedformer.kernels.runtime import compat
from fusedformer.kernels.runtime.replay import api

device = "cuda" if torch.cuda.is_available() else "cpu"
api.DEVICE, api.RECORD_AFTER = device, 0
layer = torch.nn.TransformerEncoderLayer(16, 1, 16, 0.0, batch_first=True, device=device)
x = torch.randn(1, 3, 16, device=device, requires_grad=True)
def step():
    with torch.autocast(device, torch.float16):
        return torch.autograd.grad(layer(x).sin().sum(), x)
expected = step()
with ff.backend("triton"):
    ff.fuse(layer), step()
    torch.testing.assert_close(step(), expected, atol=1e-2, rtol=1e-2)
print(bool(compat.missing_for_replay), compat.HAS_DIRECT_LAUNCH)
"""
HAVE_PUBLIC_EQUIVALENTS = ["torch._C._cuda_getDevice", "torch._C._cuda_getCurrentRawStream", "torch._foreach_copy_"]
HAVE_PUBLIC_EQUIVALENTS += ["torch._C._get_fp32_precision_getter", "torch._C._get_flash_sdp_enabled"]
HAVE_PUBLIC_EQUIVALENTS += ["triton.compiler.CompiledKernel._init_handles"]
ONLY_FOR_REPLAY = ["torch._C._dynamo.guards._reinterpret_tensor", "torch._C._dynamo.guards._empty_strided_cuda"]
ONLY_FOR_REPLAY += ["torch._C._WeakTensorRef", "torch._C._is_alias_of", "torch._C._len_torch_function_stack"]
ONLY_FOR_REPLAY += ["torch._C._autograd._top_saved_tensors_default_hooks"]


@pytest.mark.parametrize(("names", "state"), [(HAVE_PUBLIC_EQUIVALENTS, "False False"), (ONLY_FOR_REPLAY, "True True")])
def test_the_package_runs_without_the_names_that_only_save_host_time(names, state):
    result = subprocess.run([sys.executable, "-P", "-c", WITHOUT, *names], capture_output=True, text=True)
    assert result.stdout.strip() == state, result.stderr
