"""The store for SQLite, PostgreSQL, MySQL and MariaDB, on SQLAlchemy Core."""
