from django.db import migrations, models


class Migration(migrations.Migration):
    operations = (
        migrations.CreateModel(
            "Order",
            [
                ("id", models.AutoField(primary_key=True)),
                ("customer", models.CharField(max_length=20)),
                ("cents", models.IntegerField()),
                ("zip", models.IntegerField()),
                ("note", models.TextField()),
            ],
        ),
        migrations.CreateModel(
            "Outbox",
            [
                ("id", models.AutoField(primary_key=True)),
                ("subject", models.TextField()),
                ("key", models.TextField()),
                ("payload", models.JSONField()),
            ],
        ),
    )
