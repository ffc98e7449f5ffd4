"""Requests that ../outages.rs starts one at a time, through redis-py with or without retries."""

import sys

import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

# The default pauses are random, so two runs could not be compared.
retry = Retry(ConstantBackoff(0.05), 400 if sys.argv[2] == "retrying" else 0)
client = redis.Redis("127.0.0.1", int(sys.argv[1]), retry=retry, socket_timeout=20)


def request() -> str:
    try:
        if client.get("cache:page") is None:
            client.set("cache:page", "row", ex=600)
    except redis.RedisError as error:
        return repr(error)
    return "ok"


outcome = ""
for line in sys.stdin:
    print("started" if line == "start\n" else outcome, flush=True)
    if line == "start\n":
        outcome = request()
