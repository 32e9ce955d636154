from django.db import migrations, models


def backfill(apps, _):
    apps.get_model("shop", "Order").objects.update(tax=models.F("cents") / 5)


class Migration(migrations.Migration):
    dependencies = (("shop", "0003_rename"),)
    operations = (
        migrations.AddField("Order", "tax", models.IntegerField(null=True)),
        migrations.RunPython(backfill),
        migrations.AlterField("Order", "tax", models.IntegerField(default=0)),
    )
