"""Django finds the migration that creates the tables here."""
