"""The results files, one a device: `{"format": 1, "device": ..., "rows": [...]}`.

A row has a `part`, a `name` and the `run` that made it: date, hardware and versions. It holds both sides of any ratio
that is taken from it, so rows can be replaced one at a time. A failure is a row with an `error`.
"""

import json
import traceback
from pathlib import Path

FORMAT = 1
FOLDER = Path(__file__).parent / "results"
WHOLE_PART = "the whole part"


def attempt(name, measure, *arguments):
    """The row that `measure` returns, or a failure."""
    try:
        row = {"name": name} | measure(*arguments)
        json.dumps(row, allow_nan=False)
    except Exception as error:
        return failure(name, error)
    return row


def failure(name, error):
    traceback.print_exception(error)
    return {"name": name, "error": f"{type(error).__name__}: {error}"[:500]}


def read(path):
    """The file's device and rows."""
    saved = json.loads(path.read_text())
    if saved.get("format") != FORMAT:
        raise ValueError(f"{path} has format {saved.get('format')!r}, but this code reads format {FORMAT}.")
    return saved["device"], saved["rows"]


def read_folder(folder):
    return dict(map(read, sorted(folder.glob("*.json"))))


def merged(rows):
    """The newest row of each name. A failure replaces no measurement, and stands until a later run succeeds."""
    newest = {}
    for row in rows:
        key = row["part"], row["name"], "error" in row
        if key not in newest or newest[key]["run"]["date"] <= row["run"]["date"]:
            newest[key] = row

    def mended(failed):
        return any(
            part == failed["part"] and failed["name"] in (name, WHOLE_PART) and not has_error
            for (part, name, has_error), row in newest.items()
            if row["run"]["date"] > failed["run"]["date"]
        )

    return [row for row in newest.values() if "error" not in row or not mended(row)]


def add(folder, device, rows):
    """Merges the rows into the device's file, atomically. Each takes one line, so that a diff shows what was rerun."""
    path, draft = folder / f"{device}.json", folder / f"{device}.tmp"
    lines = ",\n".join(map(json.dumps, merged([*(read(path)[1] if path.exists() else []), *rows])))
    folder.mkdir(parents=True, exist_ok=True)
    draft.write_text(f'{{"format": {FORMAT}, "device": "{device}", "rows": [\n{lines}\n]}}\n')
    draft.replace(path)
