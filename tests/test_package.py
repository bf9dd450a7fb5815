"""The wheel, built through an sdist, works in an environment that has only its declared dependencies."""

import email
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(kind, project, folder):
    run(
        sys.executable,
        "-c",
        f"from setuptools import build_meta; build_meta.build_{kind}({str(folder)!r})",
        cwd=project,
    )
    (built,) = folder.iterdir()
    return built


def needed(requirements, extras=()):
    """The installed distributions that pip would bring for `requirements`."""
    for each in map(Requirement, requirements or ()):
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            distribution = metadata.distribution(each.name)
            yield distribution
            yield from needed(distribution.requires, each.extras)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """From a copy of the tree, since setuptools packs whatever an old egg-info lists."""
    folder = tmp_path_factory.mktemp("package")
    shutil.copytree(ROOT / "src", folder / "tree/src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "tree")
    shutil.unpack_archive(build("sdist", folder / "tree", folder / "sdist"), folder / "unpacked")
    (project,) = (folder / "unpacked").iterdir()
    return build("wheel", project, folder / "wheel")


@pytest.fixture(scope="module")
def programs(wheel, tmp_path_factory):
    """The `bin` folder of a new environment. Its dependencies are links to ours, which saves installing torch again."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    with zipfile.ZipFile(wheel) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith(".dist-info/METADATA")]
        requirements = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    for distribution in {each.name: each for each in needed(requirements)}.values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    options = ("--no-index", "--no-deps", "--no-compile")
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", *options, wheel, cwd=folder)
    return folder / "bin"


@pytest.mark.slow
def test_the_wheel_holds_the_package_with_its_kernels_and_nothing_else(wheel):
    files = [path.relative_to(ROOT / "src") for path in ROOT.glob("src/cobnut/**/*") if path.is_file()]
    wanted = {path.as_posix() for path in files if "__pycache__" not in path.parts}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted
    assert "cobnut/_inference/nuts/nuts.h" in wanted


@pytest.mark.slow
def test_the_installed_wheel_runs_the_readme_and_the_command(programs, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    apart = f"""
import importlib.metadata, importlib.util
assert cn.__file__.startswith({str(programs.parent)!r}), cn.__file__
assert cn.__version__ == importlib.metadata.version("cobnut")
assert not importlib.util.find_spec("pytest") and not importlib.util.find_spec("scipy")
"""
    assert "theta[H]" in run(programs / "python", "-c", example + apart, cwd=tmp_path)

    model, data = (shutil.copy(ROOT / f"examples/eight_schools.{suffix}", tmp_path) for suffix in ("py", "csv"))
    assert "theta[H]" in run(programs / "cobnut", "sample", model, "--data", data, "-o", "fit.nc", cwd=tmp_path)
    assert (tmp_path / "fit.nc").is_file()
