"""Flask-Caching, with Flask-Session for logins."""

import itertools

import redis
from flask import Flask, session
from flask_caching import Cache
from flask_session import Session

from callers import CALLERS, LONG_TTL, TTL, URL, origin, serve, together

app = Flask(__name__)
app.config.update(
    CACHE_TYPE="RedisCache",
    CACHE_REDIS_URL=URL,
    SESSION_TYPE="redis",
    SESSION_REDIS=redis.from_url(URL),
    PERMANENT_SESSION_LIFETIME=LONG_TTL,
)
cache = Cache(app)
Session(app)


@app.get("/posts")
@cache.cached(timeout=TTL)
def posts() -> str:
    return origin()


@app.get("/maybe/<int:number>")
@cache.cached(timeout=TTL, cache_none=True)
def maybe(number: int) -> str:
    """After a nil it asks EXISTS, and if the key is there the view returns None, which is an HTTP 500."""
    return origin(0.1 if number == 0 else 0)


@app.get("/user")
def user() -> str:
    return str(session.get("user", "nobody"))


@app.post("/login")
def login() -> str:
    session["user"] = "ada"
    return ""


@app.post("/logout")
def logout() -> str:
    session.clear()
    return ""


def state() -> dict[str, object]:
    backend = cache.cache
    together(lambda: backend.inc("visits"))
    holders = sum(together(lambda: cache.add("import", "owner", LONG_TTL)))

    kept, ended = app.test_client(), app.test_client()
    kept.post("/login")
    ended.post("/login")
    ended.post("/logout")
    return {
        "counter": cache.get("visits"),
        "holders": holders,
        "user": kept.get("/user").text,
        "after_logout": ended.get("/user").text,
    }


numbers = itertools.cycle(range(1, CALLERS + 1))

serve(
    state,
    view=lambda: app.test_client().get("/posts").text,
    hot_cache_none=lambda: app.test_client().get("/maybe/0").text,
    many_cache_none=lambda: app.test_client().get(f"/maybe/{next(numbers)}").text,
)
