from django.contrib.postgres.functions import RandomUUID
from django.db import migrations, models
from django.db.models.functions import Now


class Migration(migrations.Migration):
    dependencies = (("shop", "0007_other_types"),)
    operations = (
        migrations.AddField("Order", "created", models.DateTimeField(db_default=Now())),
        migrations.AddField("Order", "token", models.UUIDField(db_default=RandomUUID())),
        migrations.AddField("Outbox", "token", models.UUIDField(db_default=RandomUUID())),
    )
