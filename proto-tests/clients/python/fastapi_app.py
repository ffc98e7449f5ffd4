"""fastapi-cache2, which reads a value and its TTL in one transaction."""

from fastapi_cache import FastAPICache
from fastapi_cache.backends.redis import RedisBackend
from fastapi_cache.decorator import cache
from redis.asyncio import Redis

from callers import LONG_TTL, TTL, URL, async_origin, in_loop, serve

FastAPICache.init(RedisBackend(Redis.from_url(URL)), prefix="fastapi-cache")
titles = ["draft"]


@cache(expire=TTL)
async def post() -> str:
    return await async_origin()


@cache(expire=LONG_TTL, namespace="titles")
async def title() -> str:
    return titles[-1]


async def read() -> object:
    return await post()


async def state() -> dict[str, object]:
    await title()
    titles.append("edited")
    await FastAPICache.clear("titles")
    after_clear = await title()
    await FastAPICache.clear("titles")
    return {"after_clear": after_clear}


serve(lambda: in_loop(state()), endpoint=lambda: in_loop(read()))
