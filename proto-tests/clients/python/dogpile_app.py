"""dogpile.cache. Each read has a region of its own, as it would in a process of its own."""

import redis
from dogpile.cache import CacheRegion, make_region

from callers import LONG_TTL, TTL, URL, origin, serve, together

pool = redis.ConnectionPool.from_url(URL)


def region(**arguments: object) -> CacheRegion:
    return make_region().configure(
        "dogpile.cache.redis",
        expiration_time=TTL,
        arguments={"connection_pool": pool, "redis_expiration_time": TTL, **arguments},
    )


def state() -> dict[str, object]:
    backend = region(distributed_lock=True, thread_local_lock=False, lock_timeout=LONG_TTL).backend

    def try_lock() -> bool:
        mutex = backend.get_mutex("app:import")
        return mutex is not None and mutex.acquire(wait=False)

    return {"holders": sum(together(try_lock))}


serve(state, get_or_create=lambda: region().get_or_create("app:post:1", origin))
