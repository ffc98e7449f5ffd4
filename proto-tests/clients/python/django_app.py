"""Django's own Redis backend: pages, template fragments, get_or_set, and pages that are never stored."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import django
from django.conf import settings
from django.contrib.sessions.backends.cache import SessionStore
from django.core.cache import cache
from django.http import HttpRequest, HttpResponse, HttpResponseNotFound, HttpResponseRedirect
from django.template import Context, Engine
from django.test import RequestFactory
from django.views.decorators.cache import cache_page, never_cache

from callers import LONG_TTL, TTL, URL, origin, serve, together

# Given several servers, Django writes to the first and reads from the others.
SERVERS = [URL, *sys.argv[2:]]

settings.configure(
    SECRET_KEY="for tests",
    ALLOWED_HOSTS=["testserver"],
    SESSION_COOKIE_AGE=LONG_TTL,
    CACHES={"default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": SERVERS}},
)
django.setup()

MENU = Engine(libraries={"cache": "django.templatetags.cache"}).from_string(
    "{% load cache %}{% cache ttl menu %}{{ origin }}{% endcache %}"
)


@cache_page(TTL)
def posts(_: HttpRequest) -> HttpResponse:
    return HttpResponse(origin())


@cache_page(TTL)
def uncacheable(request: HttpRequest) -> HttpResponse:
    """Django looks each of these up, and stores none."""
    body = origin(0.02)
    if request.path == "/moved":
        return HttpResponseRedirect("/posts", content=body)
    if request.path == "/private":
        return never_cache(lambda _: HttpResponse(body))(request)
    return HttpResponseNotFound(body)


workers = ThreadPoolExecutor(4)
dead_links = itertools.cycle(["/gone/1", "/gone/1", "/gone/2", "/moved", "/private"])


def follow_dead_link() -> str:
    """Each held read takes a quarter of the site's workers from every other page."""
    return workers.submit(uncacheable, RequestFactory().get(next(dead_links))).result().content.decode()


def state() -> dict[str, object]:
    cache.add("visits", 0, LONG_TTL)
    together(lambda: cache.incr("visits"))
    holders = sum(together(lambda: cache.add("import", "owner", LONG_TTL)))
    cache.touch("import", 2 * LONG_TTL)

    kept, ended = SessionStore(), SessionStore()
    for session in (kept, ended):
        session["user"] = "ada"
        session.save()
    ended_key = ended.session_key
    ended.flush()
    return {
        "counter": cache.get("visits"),
        "holders": holders,
        "user": SessionStore(kept.session_key).get("user"),
        "after_logout": SessionStore(ended_key).get("user", "nobody"),
    }


serve(
    state,
    page=lambda: posts(RequestFactory().get("/posts")).content.decode(),
    fragment=lambda: MENU.render(Context({"ttl": TTL, "origin": origin})),
    get_or_set=lambda: cache.get_or_set("post:1", origin, TTL),
    dead_link=follow_dead_link,
)
