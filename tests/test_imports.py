"""No files of the host import each other in a circle, so each can be read after those that it needs."""

import ast
import graphlib
import re

import pytest
from harness import ROOT

CRATES = sorted(file.parent for file in (ROOT / "host").glob("**/src/lib.rs"))
CRATES = [crate for crate in CRATES if "templates" not in crate.parts]
# Generated bindings name the types of their resources, and those use the bindings' own types.
NOT_IMPORTS = re.compile(r"//[^\n]*|bindgen!\(\{.*?\}\);|#\[cfg\(test\)\]\nmod \w+ \{.*", re.DOTALL)


def circle(imports):
    try:
        graphlib.TopologicalSorter({own: used - {own} for own, used in imports.items()}).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def rust_paths(code):
    """Every path, with those of a `use` list written out."""

    def write_out(group):
        return ", ".join(
            f"{group[1]}{item.strip()}" for item in group[2].split(",") if item.strip()
        )

    code, groups = NOT_IMPORTS.sub("", code), True
    while groups:
        code, groups = re.subn(r"((?:\w+::)+)\{([^{}]*)\}", write_out, code)
    return [path.split("::") for path in re.findall(r"\w+(?:::[\w*]+)+", code)]


def rust_imports(crate):
    files = {}
    for file in crate.rglob("*.rs"):
        parts = file.relative_to(crate).with_suffix("").parts
        if not {"tests", "bin", "main"} & set(parts):
            files[parts[:-1] if parts[-1] in ["mod", "lib"] else parts] = file

    def target(module, path):
        if path[0] not in ["crate", "super", "self"] and (*module, path[0]) not in files:
            return module
        for name in path:
            if name in ["crate", "super"]:
                module = module[:-1] if name == "super" else ()
            elif (*module, name) in files:
                module = (*module, name)
            elif name != "self":
                break
        return module

    names = {module: str(file.relative_to(crate)) for module, file in files.items()}
    return {
        names[module]: {names[target(module, path)] for path in rust_paths(file.read_text())}
        for module, file in files.items()
    }


@pytest.mark.parametrize("crate", CRATES, ids=lambda crate: str(crate.parent.relative_to(ROOT)))
def test_no_crate_has_a_circle(crate):
    assert circle(rust_imports(crate)) is None


def test_a_circle_is_found_through_each_form_of_path(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "lib.rs").write_text("mod a;\nmod c;\npub use a::A;")
    (tmp_path / "a/mod.rs").write_text("mod b;\nfn f() { b::g() }")
    (tmp_path / "a/b.rs").write_text("use crate::{\n    c::{self, C},\n};")
    (tmp_path / "c.rs").write_text("// use super::A;")
    assert circle(rust_imports(tmp_path)) is None
    (tmp_path / "c.rs").write_text("use super::A;")
    files = circle(rust_imports(tmp_path)).split(" imports ")
    assert set(files) == {"lib.rs", "a/mod.rs", "a/b.rs", "c.rs"}


def test_the_python_package_has_no_circle():
    folder, trees = ROOT / "host/python", {}
    for file in folder.glob("roundpen/**/*.py"):
        module = ".".join(file.relative_to(folder).with_suffix("").parts)
        trees[module.removesuffix(".__init__")] = ast.parse(file.read_text())

    def imported(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in trees else node.module for name in inner)

    assert len(trees) > 10
    assert circle({module: set(imported(tree)) for module, tree in trees.items()}) is None
