"""Celery's result backend. Each caller polls for the result of its own task, which is still running."""

import time
import uuid

from celery import Celery

from callers import URL, serve

POLLS = 10

app = Celery(backend=URL)


def poll() -> object:
    task = str(uuid.uuid4())
    result = app.AsyncResult(task)
    for _ in range(POLLS):
        if result.ready():
            return "too soon"
        time.sleep(0.03)
    app.backend.mark_as_done(task, "row")
    return result.result


serve(dict, poll=poll)
