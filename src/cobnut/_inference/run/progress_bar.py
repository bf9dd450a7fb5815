"""The progress bar, on standard error."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

from cobnut._inference.engines.engine import Progress
from cobnut._inference.engines.settings import Settings

Show = Callable[[Progress], None]


@contextlib.contextmanager
def progress_bar(settings: Settings, shown: bool | None) -> Iterator[Show]:
    """Yields the function that moves the bar. With `shown=None`, it appears only on a terminal or in a notebook."""
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter if shown is None else shown):
        yield lambda progress: None
        return
    columns = (
        *bars.Progress.get_default_columns(),
        bars.TextColumn("{task.fields[divergences]} divergences"),
    )
    with bars.Progress(*columns, console=console) as bar:
        task = bar.add_task("Warming up", total=settings.chains * settings.iterations, divergences=0)

        def update(progress: Progress) -> None:
            stage = "Warming up" if progress.slowest < settings.warmup else "Sampling"
            states = progress.states
            iterations = int(states["iteration"].sum())
            divergences = int(states["divergences"].sum()) if "divergences" in (states.dtype.names or ()) else 0
            if progress.iterations > settings.iterations:
                stage = f"Sampling on, to {progress.iterations - settings.warmup:,} draws"
            total = len(states) * progress.iterations
            bar.update(task, description=stage, total=total, completed=iterations, divergences=divergences)

        yield update
