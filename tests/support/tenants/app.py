"""The project's Celery app. As a program, it makes the tenants, and then calls for each."""

import json
import os
import sys

import django
from django.db import connection
from django_tenants.utils import get_tenant_model, schema_context
from tenant_schemas_celery.app import CeleryApp
from tenant_schemas_celery.task import TenantTask

from celery_singleton_lock import SingletonTask
from tests.support import journal
from tests.support.apps import SETTINGS_VARIABLE

django.setup()
app = CeleryApp("tenants")
app.conf.update(json.loads(os.environ[SETTINGS_VARIABLE]))


class TenantSingleton(TenantTask, SingletonTask):
    pass


def read_shop(label, gate=None):
    with connection.cursor() as cursor:
        cursor.execute("SELECT name FROM shop")
        (shop,) = cursor.fetchone()
    journal.work(label, gate=gate, shop=shop)
    return shop


@app.task(base=SingletonTask, name="report")
def report():
    return read_shop("report")


@app.task(base=TenantSingleton, name="flaky", bind=True)
def flaky(self):
    shop = read_shop("flaky")
    if not self.request.retries:
        raise self.retry(countdown=0)
    return shop


@app.task(base=TenantSingleton, name="tick")
def tick():
    read_shop("tick", gate="go")


def make_tenants(schemas):
    with connection.schema_editor() as editor:
        editor.create_model(get_tenant_model())
        for schema in schemas:
            editor.execute(f"CREATE SCHEMA {schema}")
            editor.execute(f"CREATE TABLE {schema}.shop AS SELECT '{schema} shop' AS name")
    get_tenant_model().objects.bulk_create(get_tenant_model()(schema_name=s) for s in schemas)


def call_for(schema):
    with schema_context(schema):
        return {task.name: task.delay().id for task in (flaky, report)}


if __name__ == "__main__":
    make_tenants(sorted(set(sys.argv[1:])))
    print(json.dumps([call_for(schema) for schema in sys.argv[1:]]))
