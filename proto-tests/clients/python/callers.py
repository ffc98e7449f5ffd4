"""The callers, the origin and the dialogue with the test, shared by the Python applications."""

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

CALLERS = 50
TTL = 2
LONG_TTL = 1000
URL = f"redis://127.0.0.1:{sys.argv[1]}"

_threads = ThreadPoolExecutor(CALLERS)
_origin_calls: list[None] = []


def origin() -> str:
    _origin_calls.append(None)
    time.sleep(0.1)
    return "row"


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
