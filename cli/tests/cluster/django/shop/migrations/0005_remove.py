from django.db import migrations


class Migration(migrations.Migration):
    dependencies = (("shop", "0004_add_and_backfill"),)
    operations = (
        migrations.RemoveField("Order", "note"),
        migrations.RemoveField("Outbox", "tries"),
    )
