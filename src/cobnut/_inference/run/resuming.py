"""Whether a call may write to a store: only if that is new, or holds this very run."""

import contextlib
from typing import Any

from cobnut._data.data import Data
from cobnut._data.rereading import has_date_options
from cobnut._density.identity import is_same_model
from cobnut._density.old_keys import migrate_model_identity
from cobnut._inference.run.options import Options
from cobnut._results.io.store import Store
from cobnut._runtime.ranks import Ranks
from cobnut._support.source_lines import warn_here


def as_first_begun(data: Any, options: Options) -> Any:
    """The data as the run that is resumed read them. Before version 2 of stores, dates and totals were not known.

    A run from before centring goes on without, so this may also change `options`.
    """
    found = Store(options.store).description() if options.resume and options.store is not None else None
    if found and "reparameterize" not in found["options"]:
        options.reparameterize = False
    if not found or found["format_version"] > 1:
        return data
    data = Data(data, totals="keep")
    return data if has_date_options(data) else Data(data, parse_dates=False)


def stored_seed(options: Options, otherwise: int) -> int:
    found = Store(options.store).description() if options.resume and options.store is not None else None
    return int(found["options"]["seed"]) if found else otherwise


def claim(
    stack: contextlib.ExitStack, store: Store, ranks: Ranks, options: Options, asked: dict[str, Any]
) -> dict[str, Any] | None:
    """Locks the store until `stack` closes. Returns its description, if it has one, which must match `asked`."""
    with ranks.together():
        stack.enter_context(store.locked(ranks.rank))
        found = _earlier_run(store, options, asked)
        # A run that has ended is verified as it is loaded, and a store of many fits launch by launch.
        if found and "parts" in found and ranks.rank == 0 and not store.has_ended:
            store.verify()
        return found


def _earlier_run(store: Store, options: Options, asked: dict[str, Any]) -> dict[str, Any] | None:
    if not (found := store.description()):
        return None
    if not options.resume:
        raise FileExistsError(
            f"store={store} already holds a run. Pass resume=True to go on with it, or give another folder."
        )
    if change := _change(found, asked, options):
        store.check_description()
        raise ValueError(
            f"Cannot resume store={store}: {change}. Repeat the call that began it, or give another folder. "
            "The store is unchanged."
        )
    if found["model"]["installation"] != asked["model"]["installation"] and not store.has_ended:
        warn_here(
            f"store={store} was begun with another version of cobnut or torch. The draws are sound, but may differ "
            "from those of an unbroken run."
        )
    return found


def _change(found: dict[str, Any], asked: dict[str, Any], options: Options) -> str | None:
    if found.get("by") != asked.get("by"):
        return f"it was begun by cn.sample_many with by={found['by']!r}" if "by" in found else "cn.sample began it"
    earlier = {"ess": None} | found["options"]  # Before version 4 of stores, no run had one.
    for name, value in asked["options"].items():
        if value != earlier.get(name, value) and (name != "seed" or options.has_seed):
            return f"{name} is now {value!r}, and was {earlier[name]!r}"
    if found["ranks"] != asked["ranks"]:
        return f"it was begun by {found['ranks']}, not by {asked['ranks']}"
    names = sorted(name for name in found["data"] | asked["data"] if found["data"].get(name) != asked["data"].get(name))
    if names:
        return f"the data have changed, in {', '.join(map(repr, names))}"
    return None if has_model(found, asked["model"], options) else "the model has changed"


def has_model(found: dict[str, Any], identity: dict[str, Any], options: Options) -> bool:
    """Whether the store that `found` describes was begun with the model of this identity."""
    model = found["model"]
    if found["format_version"] < 3:
        model = migrate_model_identity(model, identity, is_many="by" in found)
    return is_same_model(model, identity, options.dtype)
