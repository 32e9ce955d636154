"""Migrations need the module, and take their models from one another."""
