"""A progress bar that only appears once work has gone on for a while."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

_PATIENCE_SECONDS = 1.0


def track(names: Sequence[str], description: str) -> Iterator[str]:
    start, bar = time.monotonic(), None
    with ExitStack() as stack:
        for done, name in enumerate(names):
            if bar is None and time.monotonic() - start > _PATIENCE_SECONDS:
                from rich.console import Console
                from rich.progress import Progress

                console = Console(stderr=True)
                bar = stack.enter_context(Progress(console=console, transient=True, disable=not console.is_terminal))
                bar.add_task(description, total=len(names))
            if bar is not None:
                bar.update(bar.task_ids[0], completed=done)
            yield name
