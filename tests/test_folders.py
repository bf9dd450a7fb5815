"""import-linter holds the packages to their order. This holds them to a size that a reader can take in."""

from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"


def test_no_folder_has_more_than_sixteen_source_files():
    folders = [path.parent for path in SOURCE.rglob("__init__.py")]
    counts = {folder.name: len([*folder.glob("*.py"), *folder.glob("*.h")]) - 1 for folder in folders}
    assert counts and not {name: count for name, count in counts.items() if count > 16}
