"""Migrates the database on the given port of this machine, one step for each line of input.

It first creates every app's tables. It prints each step's name when that is done.
"""

import sys

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

CONTRIB = ["contenttypes", "auth", "sessions", "admin", "sites", "redirects"]
DATABASE = {
    "ENGINE": "django.db.backends.postgresql",
    "HOST": "127.0.0.1",
    "PORT": sys.argv[1],
    "NAME": "postgres",
    "USER": "postgres",
}
settings.configure(
    INSTALLED_APPS=[*(f"django.contrib.{app}" for app in CONTRIB), "shop"],
    DATABASES={"default": DATABASE},
)
django.setup()

for app in [*CONTRIB, "shop"]:
    call_command("migrate", app, "0001", verbosity=0)
print("initial", flush=True)

executor = MigrationExecutor(connection)
for migration, _ in executor.migration_plan(executor.loader.graph.leaf_nodes()):
    input()
    call_command("migrate", migration.app_label, migration.name, verbosity=0)
    print(migration, flush=True)
