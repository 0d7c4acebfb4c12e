"""oslo.config's files, read with more patience than it has.

It would refuse a BOM, take an indented option for the rest of the one above, and quote a bad
line with its password.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from oslo_config import cfg, iniparser

from mistral_sched.cli.text_files import place, read_lines
from mistral_sched.errors import ConfigError

_COMMENTS = ("#", ";")
_SECTION = re.compile(r"\[\s*(.*?)\s*\]\s*(?:[#;].*)?")
_ASSIGNMENT = re.compile(r"[\w.-]+\s*(=|:\s)")

Sections = dict[str, dict[str, list[str]]]


class _Conf(cfg.ConfigOpts):
    def __init__(self, files: Sequence[tuple[str, Sections]]) -> None:
        super().__init__()
        self._files = files

    def _parse_config_files(self) -> Any:
        """There is no public way to hand oslo.config text instead of a path."""
        namespace = super()._parse_config_files()
        for path, sections in self._files:
            namespace._add_parsed_config_file(path, sections, sections)
        return namespace


def load_files(paths: Sequence[str]) -> cfg.ConfigOpts:
    conf = _Conf([(path, _parse(path)) for path in paths])
    conf([], default_config_files=[], default_config_dirs=[])
    return conf


def _parse(path: str) -> Sections:
    sections: Sections = {}
    try:
        iniparser.BaseParser.parse(cfg.ConfigParser(path, sections), _tidy(path))
    except iniparser.ParseError as error:
        raise ConfigError(
            f"{place(path, error.lineno)}: expected a [section], or `name = value` within one"
        ) from None
    return sections


def _tidy(path: str) -> Iterator[str]:
    """Only a line that can be nothing else goes on with the value above it."""
    in_value = False
    for line in read_lines(path, _COMMENTS):
        text = line.lstrip()
        if section := _SECTION.fullmatch(text):
            name = section[1].lower()
            yield "[DEFAULT]" if name == "default" else f"[{name}]"
            in_value = False
        elif not text or text.startswith(_COMMENTS):
            yield text
            in_value = False
        else:
            yield f" {text}" if in_value and text != line and not _ASSIGNMENT.match(text) else text
            in_value = True
