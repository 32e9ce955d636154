from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = (("shop", "0005_remove"),)
    operations = (
        migrations.AlterField("Order", "id", models.BigAutoField(primary_key=True)),
        migrations.AlterField("Outbox", "id", models.BigAutoField(primary_key=True)),
    )
