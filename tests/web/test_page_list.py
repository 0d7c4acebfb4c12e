"""Finding jobs in the dashboard's list, in a browser."""

from urllib.parse import quote

import pytest
from selenium.webdriver import ActionChains, Keys

from mistral_sched import Limit
from tests.support.plain_jobs import job
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.stores("sqlite")]


@pytest.mark.parametrize("text", ["MÜLLER", "C:\\data", "C:\\\\data", '"order": 1234'])
def test_what_is_shown_is_found(page, client, text):
    arguments = {"name": "Müller", "path": "C:\\data", "order": 1234}
    client.schedule_many([job(60, func_args=arguments, key="wanted"), job(key="other")])
    page.open(client, f"#text={quote(text)}")
    page.see_rows("wanted")


def test_a_tile_lists_its_own_jobs(page, client):
    client.schedule_many([job(key="now"), job(60, key="later")])
    client.schedule_many(job(delay, key="in-turn", serial=True) for delay in (60, 70))
    client.schedule(job(key="limited", limit=Limit("api", concurrent=1)))
    page.open(client)
    page.element("#stages .due").click()
    page.see_rows("now")
    page.element("#stages .blocked").click()
    page.see_rows("limited", "in-turn")


def test_failed_jobs_are_listed_by_time_of_failure(page, client, clock, start_engine, fail_a_job):
    due_first = fail_a_job("due first")
    clock.sleep(1)
    fail_a_job("due last\n(Background on this error at: elsewhere)")
    with client.store._db.dialect.engine.begin() as sql:
        later = "UPDATE scheduled_jobs SET failed_at = failed_at + 5 WHERE id = ?"
        sql.exec_driver_sql(later, (due_first.id,))
    page.open(client, "#state=failed")
    page.see_rows("ValueError: due first", "ValueError: due last")


def test_the_address_holds_the_view_and_back_has_no_dead_steps(page, client):
    client.schedule_many(job(60 + n, key=f"key-{n}") for n in range(24))
    last_page = [f"key-{n}" for n in range(20, 24)]
    page.open(client)
    page.element("#stages .scheduled").click()
    page.element("[name=text]").send_keys("key-")
    wait_until(lambda: "text=key-" in page.browser.current_url)
    page.element("#next[aria-disabled=false]").click()
    page.see_rows(*last_page)

    page.browser.refresh()
    page.see_rows(*last_page)
    assert page.element("[name=text]").get_property("value") == "key-"
    assert page.texts(":checked + span") == ["Scheduled"]

    for row, key in enumerate(last_page, 1):
        page.element(f"#jobs tr:nth-child({row}) a").click()
        page.see("#job-body", key)
        page.element("#close").click()
        page.see_none("#job[open]")
    page.browser.back()
    page.see("#jobs-note", "Page 1")


def test_the_keyboard_keeps_its_place(page, client):
    stored = client.schedule_many(job(60 + n, key=f"key-{n}") for n in range(21))
    page.open(client)
    page.element("#next[aria-disabled=false]").send_keys(Keys.ENTER)
    page.see_rows("key-20")
    assert page.texts("#next:focus")

    page.element("#jobs a").send_keys(Keys.ENTER)
    page.see("#job-body", "key-20")
    page.press(Keys.ESCAPE)
    page.see_none("#job[open]")
    client.schedule(job(79.5, key="newcomer"))
    page.see_rows("newcomer", "key-20")
    assert page.element("#jobs a:focus").get_attribute("data-key") == stored[-1].id


def test_a_filtered_list_is_live_and_says_when_the_pointer_pauses_it(page, client):
    client.schedule(job(60, queue="mail", key="first"))
    page.open(client, "#queue=mail")
    page.see_rows("first")
    client.schedule(job(70, queue="mail", key="second"))
    page.see_rows("first", "second")

    ActionChains(page.browser).move_to_element(page.element("#jobs tbody tr")).perform()
    page.see("[data-age=jobs]", "Paused under the pointer. Updated")
    client.schedule(job(80, queue="mail", key="third"))
    page.point_at(0, 0)
    page.see_rows("first", "second", "third")
