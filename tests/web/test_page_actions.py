"""Changing things from the dashboard, in a browser."""

import pytest
from selenium.webdriver import ActionChains, Keys

from tests.support import plain_jobs
from tests.support.plain_jobs import job
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.stores("sqlite")]


def test_a_job_is_retried_and_then_cancelled(page, client, fail_a_job):
    stored = fail_a_job()
    page.open(client, f"#job={stored.id}", allow_actions=True)
    page.element("#retry").click()
    page.element("#cancel").click()
    page.see("#question", "Cancel this job?")
    assert client.get(stored.id).state == "waiting"
    page.element("#yes").click()
    page.see("#job-body", "It was cancelled.")
    assert client.get(stored.id) is None


def test_actions_on_groups_queues_and_schedules(page, client, start_engine):
    running = start_engine().scheduler.schedule(job(key="k"))
    client.schedule_many([job(60, key="k")] * 2)
    client.add_recurring("often", job(), every=150)
    page.open(client, "#key=k", allow_actions=True)
    page.see("#recurring", "every 2 min 30 s")
    page.element("#all button").click()
    page.see("#question", "Cancel 3 jobs with the key k?")
    page.element("#yes").click()
    page.see("#jobs", "told to stop")
    assert [stored.id for stored in client.list_jobs()] == [running.id]
    page.element("#recurring [data-action=run]").click()
    page.see("#message", "is due now")
    page.element("#recurring [data-action=pause]").click()
    page.see("#recurring :focus", "Resume")


def test_a_retried_job_shows_how_it_ended(page, client, start_engine, fail_a_job, monkeypatch):
    stored = fail_a_job("first line\nsecond line", keep=60)
    page.open(client, f"#job={stored.id}", allow_actions=True)
    page.see("#jobs", "ValueError: first line")
    monkeypatch.setattr(plain_jobs.fail, "__code__", (lambda message: message).__code__)
    page.element("#retry").click()
    page.element("#cancel")
    start_engine().turn()
    page.see("#job-body", "It has succeeded.")
    page.see("#result", "second line")


def test_a_double_click_cancels_nothing_and_there_is_a_way_out(page, client):
    stored = client.schedule(job(60))
    page.open(client, f"#job={stored.id}", allow_actions=True)
    ActionChains(page.browser).double_click(page.element("#cancel")).perform()
    page.see("#confirm :focus", "Go back")

    # Even if the second click lands on the button that confirms.
    second_click = "arguments[0].dispatchEvent(new MouseEvent('click', {bubbles: true, detail: 2}))"
    page.browser.execute_script(second_click, page.element("#yes"))
    assert page.texts("#confirm[open]")
    page.press(Keys.ESCAPE)
    page.see_none("#confirm[open]")
    page.see("#job[open] :focus", "Cancel job")
    assert client.get(stored.id).state == "waiting"


def test_a_running_job_that_was_cancelled_says_so_when_reopened(page, client, start_engine):
    stored = start_engine().scheduler.schedule(job())
    assert not client.cancel(stored.id)
    page.open(client, f"#job={stored.id}", allow_actions=True)
    page.see("#job-body", "It is told to stop")
    assert page.texts("#cancel") == []


def test_retrying_by_keyboard_keeps_the_focus(page, client, fail_a_job):
    page.open(client, f"#job={fail_a_job().id}", allow_actions=True)
    page.element("#retry").send_keys(Keys.ENTER)
    page.element("#cancel")
    assert page.texts("#job-body:focus, #job-body :focus")


def test_all_that_match_are_retried_after_a_count(page, client, fail_a_job):
    for key in ("acme", "acme", "other"):
        fail_a_job(key=key)
    page.open(client, "#state=failed", allow_actions=True)
    page.see("#all", "filter by queue, key or function")
    page.element("[name=key]").send_keys("acme")
    page.see_rows("acme", "acme")
    page.element("#all button").click()
    page.see("#question", "Retry 2 failed jobs with the key acme?")
    page.element("#yes").click()
    page.see("#message", "Retried 2 jobs.")
    assert [stored.key for stored in client.list_jobs(state="failed")] == ["other"]


def test_a_queue_is_paused_and_resumed(page, client, start_engine):
    client.schedule(job())
    page.open(client, allow_actions=True)
    page.element("#queues [data-action=pause]").click()
    page.see("#queues", "paused")
    engine = start_engine()
    engine.turn()
    assert len(client.list_jobs()) == 1

    page.element("#queues [data-action=resume]").click()
    page.see("#message", "The queue is resumed.")
    engine.stay_alive()
    engine.turn()
    wait_until(lambda: not client.list_jobs())


def test_a_read_only_page_offers_no_action(page, client, fail_a_job):
    client.add_recurring("often", job(), every=60)
    page.open(client, f"#queue=default&job={fail_a_job().id}")
    page.see("#job-body", "It has failed")
    page.see("#recurring", "often")
    assert page.texts("[data-action]") == []
