"""Finds the model in a Python file, or in a Stan program."""

import inspect
import runpy
import sys
from pathlib import Path

from cobnut._model.running import ModelFunction, name_the_line
from cobnut._stan.paths import as_model, is_stan_path


def find_model(argument: str) -> ModelFunction:
    """The named function; else the one called `model`; else the file's only function whose first argument is `m`."""
    if is_stan_path(argument):
        return as_model(argument)
    file, _, name = argument.rpartition(":")
    path, name = (Path(file), name) if file and name.isidentifier() else (Path(argument), "")
    if not path.is_file():
        raise FileNotFoundError(f"There is no model file {path}. Give the path of a Python file, as in model.py:radon.")
    sys.path.insert(0, str(path.resolve().parent))  # As for a script, its neighbours can be imported.
    try:
        names = runpy.run_path(str(path), run_name="cobnut_model")
    except Exception as error:
        name_the_line(error)
        raise
    own = {
        key: value for key, value in names.items() if inspect.isfunction(value) and value.__module__ == "cobnut_model"
    }
    models = [key for key, value in own.items() if list(inspect.signature(value).parameters)[:1] == ["m"]] or list(own)
    name = name or ("model" if "model" in own else models[0] if len(models) == 1 else "")
    if not callable(names.get(name)):
        problem = f"has no function {name!r}" if name else "does not define exactly one model"
        raise ValueError(f"{path} {problem}. Name one as {path}:FUNCTION; it defines {', '.join(own) or 'none'}.")
    return names[name]
