"""Files as people save them."""

import json

import pytest
from oslo_config import cfg

from mistral_sched import ConfigError, create_scheduler
from mistral_sched.cli.target import Target
from mistral_sched.spelling import misspelt

CONFIG = """\
[DEFAULT]
scheduler_type = default
[database]
connection = sqlite:///jobs.db
# For the café
[scheduler]
node_name = Zürich 1
batch_size = 7
queues = default,mail:4
"""
JOBS = """\
{"func_name": "app.greet", "func_args": {"name": "Zoë\u2028"}, "key": "a"}
{"func_name": "app.greet", "run_after": 60, "key": "b"}
"""
SAVED = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "trailing spaces": lambda text: text.replace("\n", " \t\xa0\n").encode(),
    "indented": lambda text: ("  " + text.replace("\n", "\n\t ")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "joined with BOMs": lambda text: text.replace("\n", "\n\ufeff").encode(),
}
each_way = pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)


def settings_from(data, directory):
    (directory / "a.conf").write_bytes(data)
    found = Target([str(directory / "a.conf")], None).settings
    return found.connection, found.node_name, found.batch_size, found.queues


EXPECTED = ("sqlite:///jobs.db", "Zürich 1", 7, ("default", "mail:4"))


@each_way
def test_a_config_file_reads_the_same(save, cli, tmp_path):
    assert settings_from(save(CONFIG), tmp_path) == EXPECTED


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        (b"[scheduler]", b"[ Scheduler ]  # ours"),
        (b"default,mail:4", b"default,\n    mail:4"),
        ("café".encode(), "café".encode("cp1252")),
    ],
)
def test_a_config_file_as_typed(clean, typed, cli, tmp_path):
    assert settings_from(CONFIG.encode().replace(clean, typed), tmp_path) == EXPECTED


def test_a_comment_is_not_taken_for_part_of_a_value(cli, tmp_path):
    with pytest.raises(ConfigError, match="connection seems to end in a comment"):
        settings_from(CONFIG.replace("jobs.db", "jobs.db  # for now").encode(), tmp_path)


@each_way
def test_jobs_read_the_same(save, cli, tmp_path):
    (tmp_path / "jobs.jsonl").write_bytes(save(JOBS))
    store = ("--connection", "sqlite:///jobs.db")
    ids = cli("submit", "--file", "jobs.jsonl", *store)[1].split()
    shown = [json.loads(cli("jobs", "show", job_id, "--json", *store)[1]) for job_id in ids]
    assert [(j["key"], j["arguments"]) for j in shown] == [("a", {"name": "Zoë\u2028"}), ("b", {})]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b"[", "one job on each line"),
        (b'{"func_name": }', "is not JSON"),
        (b'{"func_name": "a.b", "key": "caf\xe9"}', "is not UTF-8"),
        (b'{"func_name": "a.b", "run_aftre": 1}', "did you mean run_after?"),
        (b'{"func_name": "a.b", "priority": 1000}', "priority"),
    ],
)
def test_a_bad_line_is_numbered_and_nothing_is_submitted(line, said, cli, tmp_path):
    store = ("--connection", "sqlite:///jobs.db")
    cli("db", "upgrade", *store)
    (tmp_path / "jobs.jsonl").write_bytes(SAVED["CRLF"](f"\ufeff{JOBS}\n") + line)
    status, output, complaint = cli("submit", "--file", "jobs.jsonl", *store)
    assert (status, output) == (1, "")
    assert "jobs.jsonl, line 4: " in complaint
    assert said in complaint
    assert json.loads(cli("jobs", "list", "--json", *store)[1])["jobs"] == []


def host_conf(text, directory):
    (directory / "host.conf").write_text(text)
    conf = cfg.ConfigOpts()
    conf.register_opt(cfg.StrOpt("batch_sizes"), "scheduler")
    conf([f"--config-file={directory / 'host.conf'}"])
    return conf


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[scheduler]\nfixed_dealy = 1", "did you mean fixed_delay?"),
        ("[scheduler]\nBatch-Size = 1", "did you mean batch_size?"),
        ("[scheduler]\nzzz = 1", "'zzz', so it is ignored"),
        ("[scheduler]\nscheduler_type = legacy", "did you mean scheduler_type in [DEFAULT]?"),
        ("[DEFAULT]\nin_memory_workers = 1", "did you mean in_memory_workers in [scheduler]?"),
        ("[database]\nconection = x", "did you mean connection?"),
        ("[schedular]\nbatch_size = 1\nqueues = a", "did you mean [scheduler]?"),
    ],
)
def test_a_misspelt_option_gets_the_nearest_name(text, said, cli, tmp_path):
    (warning,) = misspelt(host_conf(text, tmp_path))
    assert warning.endswith(said)


def test_the_hosts_own_options_get_no_warning(cli, tmp_path):
    text = (
        "[DEFAULT]\ndebug = true\n[database]\nconnection_debug = 1\nslave_connection = x\n"
        "[scheduler]\nbatch_sizes = 1\n[engine]\nbatch_size = 1\n[api_database]\nconnection = x\n"
    )
    assert misspelt(host_conf(text, tmp_path)) == []


def test_a_host_is_warned_in_its_log(cli, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("OS_SCHEDULER__QUEUE", "mail")
    conf = host_conf("[scheduler]\nfixed_dealy = hunter2", tmp_path)
    create_scheduler("sqlite:///jobs.db", conf=conf).stop()
    assert [text.split()[-1] for text in caplog.messages] == ["fixed_delay?", "queues?"]
    assert "hunter2" not in caplog.text


def test_a_command_warns_once_and_goes_on(cli, tmp_path, caplog):
    (tmp_path / "a.conf").write_text(CONFIG + "fixed_dealy = 1\n")
    status, _, complaint = cli("submit", "app.greet", "--config-file", "a.conf")
    assert (status, (complaint + caplog.text).count("did you mean fixed_delay?")) == (0, 1)
    assert cli("check", "--strict", "--config-file", "a.conf")[0] == 1
