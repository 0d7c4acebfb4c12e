"""The store and the options that a command works with."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from oslo_config import cfg, iniparser

from mistral_sched.api import create_scheduler
from mistral_sched.config import OPTIONS
from mistral_sched.errors import ConfigError
from mistral_sched.schedulers.base import Scheduler
from mistral_sched.settings import Settings, load_settings
from mistral_sched.stores import open_store
from mistral_sched.stores.base import Store


class Target:
    """The command line wins over the environment, and that over the files."""

    def __init__(self, config_files: Sequence[str], connection: str | None) -> None:
        self._config_files = config_files
        self._overrides: dict[str, Any] = {} if connection is None else {"connection": connection}

    def override(self, **options: Any) -> None:
        """Set options from a command's flags, before any is read. None leaves one alone."""
        self._overrides |= {name: value for name, value in options.items() if value is not None}

    @cached_property
    def settings(self) -> Settings:
        return load_settings(self._conf, **self._overrides)

    def url(self, *, create: bool = False) -> str:
        """Opening a SQLite file creates it, so only with `create` may it be missing."""
        url = self.settings.connection
        if not url:
            raise ConfigError(
                "no store is named; pass --connection URL, or --config-file with [database] "
                "connection, or set OS_DATABASE__CONNECTION"
            )
        if not create and (path := _sqlite_file(url)) and not path.exists():
            raise ConfigError(
                f"{path.absolute()} does not exist; check the path, or create it with "
                "`mistral-sched db upgrade`"
            )
        return url

    def scheduler(self, *, create: bool = False) -> Scheduler:
        options: dict[str, Any] = {**self._overrides, "connection": self.url(create=create)}
        return create_scheduler(conf=self._conf, **options)

    def store(self) -> Store:
        return open_store(self.url(), self.settings)

    @cached_property
    def _conf(self) -> cfg.ConfigOpts:
        for path in self._config_files:
            _check_file(path)
        conf = cfg.ConfigOpts()
        arguments = [f"--config-file={path}" for path in self._config_files]
        conf(arguments, default_config_files=[], default_config_dirs=[])
        return conf


def _check_file(path: str) -> None:
    """oslo.config would ignore a misspelt option, and quote a bad line with its password."""
    sections: dict[str, dict[str, list[str]]] = {}
    try:
        cfg.ConfigParser(str(Path(path).expanduser()), sections).parse()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"cannot read {path}: it is not text") from None
    except iniparser.ParseError as error:
        raise ConfigError(
            f"{path}, line {error.lineno}: expected a [section], or `name = value` within one"
        ) from None
    known = {opt.dest for opt in OPTIONS["scheduler"]}
    if unknown := sorted(sections.get("scheduler", {}).keys() - known):
        raise ConfigError(f"{path}: [scheduler] has no option {', '.join(unknown)}")


def _sqlite_file(text: str) -> Path | None:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        return None  # the store explains what is wrong with it
    if url.get_backend_name() != "sqlite" or not url.database or ":memory:" in url.database:
        return None
    return Path(url.database.removeprefix("file:") if "uri" in url.query else url.database)
