"""Django's own Redis backend: cached pages, template fragments and get_or_set."""

import django
from django.conf import settings
from django.contrib.sessions.backends.cache import SessionStore
from django.core.cache import cache
from django.http import HttpRequest, HttpResponse
from django.template import Context, Engine
from django.test import RequestFactory
from django.views.decorators.cache import cache_page

from callers import LONG_TTL, TTL, URL, origin, serve, together

settings.configure(
    SECRET_KEY="for tests",
    ALLOWED_HOSTS=["testserver"],
    SESSION_COOKIE_AGE=LONG_TTL,
    CACHES={"default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": URL}},
)
django.setup()

MENU = Engine(libraries={"cache": "django.templatetags.cache"}).from_string(
    "{% load cache %}{% cache ttl menu %}{{ origin }}{% endcache %}"
)


@cache_page(TTL)
def posts(_: HttpRequest) -> HttpResponse:
    return HttpResponse(origin())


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
)
