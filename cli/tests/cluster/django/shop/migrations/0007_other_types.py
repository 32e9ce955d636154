from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = (("shop", "0006_big_keys"),)
    operations = (
        migrations.AlterField("Order", "zip", models.CharField(max_length=10)),
        migrations.AlterField("Order", "tax", models.DecimalField(max_digits=10, decimal_places=2)),
        migrations.AlterField("Order", "buyer", models.TextField()),
    )
