"""django-redis where a held read can hurt: with a small pool, with a short timeout, and in an event loop."""

import itertools
import time

from django.conf import settings
from django.core.cache import cache, caches
from redis import RedisError

from callers import CALLERS, TTL, URL, async_origin, in_loop, origin, serve

BACKEND = {"BACKEND": "django_redis.cache.RedisCache"}
# django-redis keeps one pool for each URL, whatever the options.
settings.configure(
    CACHES={
        "default": BACKEND | {"LOCATION": f"{URL}/2"},
        "small_pool": BACKEND
        | {"LOCATION": f"{URL}/0", "OPTIONS": {"CONNECTION_POOL_KWARGS": {"max_connections": 20}}},
        "short_timeout": BACKEND | {"LOCATION": f"{URL}/1", "OPTIONS": {"SOCKET_TIMEOUT": 0.5}},
    }
)
arrivals = itertools.count()


def read(alias: str, fill_seconds: float) -> object:
    # Callers who all came in one instant would overfill the pool on plain Redis too.
    time.sleep(next(arrivals) % CALLERS * 0.004)
    try:
        row = caches[alias].get("post:1")
        if row is None:
            row = origin(fill_seconds)
            caches[alias].set("post:1", row, TTL)
    except RedisError as error:
        return error
    return row


async def read_blocking_the_loop() -> object:
    """While one caller's read is held, the caller who has to fill cannot run."""
    row = cache.get("post:1")
    if row is None:
        row = await async_origin()
        cache.set("post:1", row, TTL)
    return row


serve(
    dict,
    small_pool=lambda: read("small_pool", 0.3),
    short_timeout=lambda: read("short_timeout", 0.7),
    event_loop=lambda: in_loop(read_blocking_the_loop()),
)
