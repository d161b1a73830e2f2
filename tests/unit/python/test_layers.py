"""What import-linter and ruff cannot see of the package's layers."""

import ast
import functools
import subprocess
import sys
from pathlib import Path

import pytest

import ckptd
from ckptd import _plugins

PACKAGE = Path(ckptd.__file__).parent
ROLES = {name: role for name, role in vars(_plugins).items() if isinstance(role, _plugins.Role)}


@functools.cache
def imports(folder):
    """The file, module and name of each import, those inside functions included."""
    found = []
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                found += [(path, node.module, alias.name) for alias in node.names]
            elif isinstance(node, ast.Import):
                found += [(path, alias.name, "") for alias in node.names]
    assert found
    return found


def is_module(dotted):
    path = PACKAGE.parent.joinpath(*dotted.split("."))
    return path.is_dir() or path.with_suffix(".py").exists() or path.with_suffix(".pyi").exists()


def test_importing_the_package_imports_no_framework_and_no_plug_in():
    code = "import sys; before = {*sys.modules}; import ckptd; print(*{*sys.modules} - before)"
    new = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.partition(".")[0] for name in new} - sys.stdlib_module_names == {"ckptd"}
    assert [name for name in new if name.startswith(("ckptd._backends", "ckptd.adapters"))] == []


def test_no_module_imports_what_the_package_exports():
    from_top = {name for _, module, name in imports(PACKAGE) if module == "ckptd"}
    assert [name for name in from_top if not name or not is_module(f"ckptd.{name}")] == []


def test_no_module_imports_a_private_name_of_another():
    assert [
        (path.name, module, name)
        for path, module, name in imports(PACKAGE)
        if module.startswith("ckptd") and name.startswith("_") and not is_module(f"{module}.{name}")
    ] == []


def test_only_compat_files_import_private_parts_of_a_framework():
    assert [
        (path.name, module, name)
        for path, module, name in imports(PACKAGE / "adapters")
        if not module.startswith("ckptd") and "._" in f".{module}.{name}"
        if path.name != "_compat.py"
    ] == []


def defined_names(module):
    """Without importing it, since a framework takes seconds."""
    path = PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py")
    body = ast.parse(path.read_text()).body
    assigned = {
        target.id for node in body if isinstance(node, ast.Assign) for target in node.targets
    }
    return assigned | {n.name for n in body if isinstance(n, ast.FunctionDef | ast.ClassDef)}


@pytest.mark.parametrize("role", ROLES.values(), ids=ROLES)
def test_each_plug_in_has_what_its_role_needs(role):
    for module in role.modules.values():
        assert set(role.names) <= defined_names(module), module


def test_only_the_plug_ins_of_imported_libraries_are_active(monkeypatch):
    role = _plugins.Role((), {"absent": "no_such_module", "blocked": "nor_this", "os": "json"})
    monkeypatch.setitem(sys.modules, "blocked", None)
    assert [module.__name__ for module in role.active()] == ["json"]
    assert [module.__name__ for module in role.loaded()] == ["json"]
