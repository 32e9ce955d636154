from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = (("shop", "0008_database_defaults"), ("sites", "0002_alter_domain_unique"))
    operations = (
        migrations.AddIndex("Order", models.Index(fields=["status"], name="order_status")),
        migrations.AddField(
            "Order", "site", models.ForeignKey("sites.Site", models.CASCADE, default=1)
        ),
    )
