"""cashews, with its blocking pool of 10 connections, its tags, counters and locks."""

import asyncio

from cashews import Cache, cache

from callers import CALLERS, LONG_TTL, TTL, URL, async_origin, in_loop, serve

# By default cashews would turn an error or a timeout into a miss, and so hide it.
cache.setup(URL, suppress=False)


async def read_in_a_process_of_its_own() -> str:
    own = Cache()
    own.setup(URL, suppress=False)
    row = await own(ttl=TTL, key="post:1")(async_origin)()
    await own.close()
    return row


async def read_through_one_pool() -> object:
    """Unlike the decorator, `get` does not merge the callers of a process."""
    row = await cache.get("post:1")
    if row is None:
        row = await async_origin()
        await cache.set("post:1", row, TTL)
    return row


async def left_by_delete_tags(tag: str, after_seconds: float) -> int:
    """A tag's set has its entries' TTL, so it misses any entry that outlives it."""
    keys = [f"post:{tag}:{n}" for n in range(CALLERS)]
    for key in keys:
        await cache.set(key, "row", expire=TTL, tags=[tag])
    await asyncio.sleep(after_seconds)
    await cache.delete_tags(tag)
    return (await cache.get_many(*keys)).count("row")


async def state() -> dict[str, object]:
    await asyncio.gather(*(cache.incr("visits", expire=LONG_TTL) for _ in range(CALLERS)))
    attempts = await asyncio.gather(*(cache.set_lock("import", n, LONG_TTL) for n in range(CALLERS)))
    left = await asyncio.gather(left_by_delete_tags("early", 0.9 * TTL), left_by_delete_tags("late", TTL))
    return {
        "counter": await cache.get("visits"),
        "holders": sum(attempts),
        "after_delete_tags": sum(left),
    }


serve(
    lambda: in_loop(state()),
    decorator=lambda: in_loop(read_in_a_process_of_its_own()),
    one_pool=lambda: in_loop(read_through_one_pool()),
)
