"""The callers, the origin and the dialogue with the test, shared by the Python applications."""

import asyncio
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

CALLERS = 50
TTL = 2
LONG_TTL = 1000
URL = f"redis://127.0.0.1:{sys.argv[1]}"

_threads = ThreadPoolExecutor(CALLERS)
_origin_calls: list[None] = []
_loop = asyncio.new_event_loop()
threading.Thread(target=_loop.run_forever, daemon=True).start()


def origin(seconds: float = 0.1) -> str:
    _origin_calls.append(None)
    time.sleep(seconds)
    return "row"


async def async_origin() -> str:
    _origin_calls.append(None)
    return await asyncio.sleep(0.1, "row")


def in_loop(job: Coroutine[object, object, T]) -> T:
    """Runs a coroutine in the one event loop that all callers share, as under an ASGI server."""
    return asyncio.run_coroutine_threadsafe(job, _loop).result()


def together(job: Callable[[], T]) -> list[T]:
    gate = threading.Barrier(CALLERS)

    def run(_: int) -> T:
        gate.wait()
        return job()

    return list(_threads.map(run, range(CALLERS)))


def serve(state: Callable[[], dict[str, object]], **reads: Callable[[], object]) -> None:
    for line in sys.stdin:
        if line.strip() == "state":
            print(*(f"{name}={value}" for name, value in state().items()), flush=True)
        else:
            _origin_calls.clear()
            rows = together(reads[line.strip()]).count("row")
            print(rows, len(_origin_calls), flush=True)
