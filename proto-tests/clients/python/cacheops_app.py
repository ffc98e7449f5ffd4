"""django-cacheops, which caches querysets, and both fills and invalidates them with scripts."""

from collections.abc import Callable
from typing import Any

import django
from django.conf import settings
from django.db import connection

from callers import TTL, URL, origin, serve

settings.configure(
    INSTALLED_APPS=["cacheops", "django.contrib.sites"],
    DATABASES={
        "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "file:sites?mode=memory&cache=shared"}
    },
    CACHEOPS_REDIS=URL,
    CACHEOPS={"sites.site": {"ops": "all", "timeout": TTL}},
)
django.setup()

from cacheops import invalidate_all  # noqa: E402
from django.contrib.sites.models import Site  # noqa: E402

with connection.schema_editor() as editor:
    editor.create_model(Site)
Site.objects.create(id=1, domain="one.example", name="row")


def slowly(execute: Callable[..., object], *arguments: object) -> Any:  # noqa: ANN401
    origin()
    return execute(*arguments)


def read() -> str:
    with connection.execute_wrapper(slowly):
        return str(Site.objects.get(id=1).name)


def state() -> dict[str, object]:
    Site.objects.create(id=2, domain="two.example", name="draft")
    site = Site.objects.get(id=2)
    site.name = "edited"
    site.save()
    after_edit = Site.objects.get(id=2).name
    invalidate_all()
    return {"after_edit": after_edit}


serve(state, queryset=read)
