"""Which files of the code may import from which."""

import ast
import re
from graphlib import CycleError, TopologicalSorter

import pytest
from support import ROOT

TEST_ONLY = {"conformance", "testing", "oracles", "tests"}
USE = re.compile(r"^\s*(pub(?:\(\w+\))? )?use ([^;]+);", re.M)


def rust_modules():
    """The code of each file, without its comments and tests, by its path from the crate's root."""
    modules = {}
    for file in sorted((ROOT / "src").rglob("*.rs")):
        module = file.relative_to(ROOT / "src").with_suffix("").parts
        if not TEST_ONLY & set(module) and module != ("main",):
            code = file.read_text().split("#[cfg(test)]\nmod tests {")[0]
            module = module[:-1] if module[-1] in ("mod", "lib") else module
            modules[module] = re.sub(r"^\s*//.*", "", code, flags=re.M)
    return modules


def paths_in(tree):
    """`a::{b, c::{self, d}}` has the paths a::b, a::c and a::c::d."""
    prefixes, path, paths = [()], (), []
    for token in re.findall(r"\w+|[{},]", re.sub(r" as \w+", "", tree) + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token not in ",}":
            path += (token,)
            continue
        elif path:
            paths.append(prefixes[-1] + (path[:-1] if path[-1] == "self" else path))
        if token == "}":
            prefixes.pop()
        path = ()
    return paths


def rust_imports():
    """The files that each file takes names from. A re-export leads to the file that defines it."""
    modules = rust_modules()

    def definer(module, path):
        if not path:
            return module
        name, rest = path[0], path[1:]
        steps = {"crate": (), "self": module, "super": module[:-1]}
        step = steps.get(name, (*module, name))
        if step in modules:
            return definer(step, rest)
        for _, tree in USE.findall(modules[module]):
            for used in paths_in(tree):
                if used[-1] == name and len(used) > 1 and is_ours(module, used):
                    return definer(module, used + rest)
        return module

    def is_ours(module, path):
        return path[0] in ("crate", "self", "super") or (*module, path[0]) in modules

    imports = {}
    for module, code in modules.items():
        inline = re.findall(r"\b(?:crate|super)(?:::\w+)+", USE.sub("", code))
        paths = [
            path for tree in inline + [t for _, t in USE.findall(code)] for path in paths_in(tree)
        ]
        used = {definer(module, path) for path in paths if is_ours(module, path)}
        # A folder's mod.rs has to name the files in it, and is what they have in common.
        imports[module] = {other for other in used if other and other[: len(module)] != module}
    return imports


def python_imports():
    """The modules that each module imports, at its top or inside a function."""
    files = {}
    for file in sorted((ROOT / "python/safetfs").rglob("*.py")):
        module = file.relative_to(ROOT / "python").with_suffix("").parts
        files[module[:-1] if module[-1] == "__init__" else module] = file
    imports = {module: set() for module in files}
    for module, file in files.items():
        package = module if file.stem == "__init__" else module[:-1]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imports[module] |= {tuple(name.name.split(".")) for name in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) + 1 - node.level] if node.level else ()
                base += tuple(node.module.split(".")) if node.module else ()
                for name in node.names:
                    inner = (*base, name.name)
                    is_module = inner in files or name.name == "_native"
                    imports[module].add(inner if is_module else base)
    return imports


def test_modules_import_only_from_those_above_them():
    order = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/design.md").read_text(), re.M)
    order = order[: order.index("python") + 1]
    imports = rust_imports()
    assert sorted(order) == sorted({module[0] for module in imports if module})
    for module, used in imports.items():
        assert [other for other in used if order.index(other[0]) > order.index(module[0])] == []


def test_only_one_folder_knows_fuser():
    for file in (ROOT / "src").rglob("*.rs"):
        assert "fuser::" not in file.read_text() or file.parent.name == "fuse", file


@pytest.mark.parametrize("find", [rust_imports, python_imports])
def test_there_are_no_import_circles(find):
    imports = find()
    assert sum(map(len, imports.values())) > len(imports)
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join("/".join(module) for module in reversed(error.args[1])))
