from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = (("shop", "0001_initial"),)
    operations = (
        migrations.AddField("Order", "status", models.CharField(max_length=10, default="new")),
        migrations.AddField("Outbox", "attempts", models.IntegerField(default=0)),
    )
