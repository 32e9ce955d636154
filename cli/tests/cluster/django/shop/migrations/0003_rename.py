from django.db import migrations


class Migration(migrations.Migration):
    dependencies = (("shop", "0002_add_with_default"),)
    operations = (
        migrations.RenameField("Order", "customer", "buyer"),
        migrations.RenameField("Outbox", "attempts", "tries"),
    )
