"""Waits for what the user's async functions return."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Sequence
from typing import Any


def settled(values: Sequence[Any]) -> list[Any]:
    """With each awaitable replaced by its result. They run at the same time."""

    async def result(value: Any) -> Any:
        try:
            return await value if inspect.isawaitable(value) else value
        except SystemExit as error:  # It would end the loop, and leave the caller waiting for ever.
            raise RuntimeError(f"An async function has called sys.exit({error.code!r}).") from error

    async def results() -> list[Any]:
        return await asyncio.gather(*map(result, values))

    if not any(map(inspect.isawaitable, values)):
        return list(values)
    return asyncio.run_coroutine_threadsafe(results(), _loop()).result()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for good, since a client that a function keeps is tied to it. A notebook's thread has a loop already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="easydel-async", daemon=True).start()
    return loop
