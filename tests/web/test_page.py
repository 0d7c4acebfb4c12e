"""The dashboard in headless Chromium."""

import os
import shutil
import threading
from wsgiref.util import shift_path_info

import pytest
from selenium import webdriver

from mistral_sched import Limit
from mistral_sched.web import create_app
from mistral_sched.web.server import Server
from tests.support.plain_jobs import job
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.stores("sqlite")]

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
FLAGS = ("headless=new", "no-sandbox", "disable-dev-shm-usage", "no-proxy-server")


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        reason = "NOT TESTED in a browser (Debian packages: chromium, chromium-driver)"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in (*FLAGS, "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    """Finds elements afresh at each step, because the page redraws itself."""

    def __init__(self, browser, server):
        self.browser = browser
        self.server = server

    def open(self, scheduler, fragment="", width=1200, **options):
        dashboard = create_app(scheduler, **options)

        def mounted(environ, start_response):
            shift_path_info(environ)
            return dashboard(environ, start_response)

        self.server.set_app(mounted)
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.browser.get(f"{self.server.url}ops{fragment}")

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.innerText)"
        return self.browser.execute_script(script, selector)

    def see(self, selector, text):
        wait_until(
            lambda: any(text in shown for shown in self.texts(selector)),
            message=lambda: f"{text!r} in {self.texts(selector)}",
        )

    def element(self, selector):
        def visible():
            found = self.browser.find_elements("css selector", selector)
            return [element for element in found[:1] if element.is_displayed()]

        return wait_until(visible, message=selector)[0]

    def errors(self):
        return [entry["message"] for entry in self.browser.get_log("browser")]


@pytest.fixture
def page(browser):
    with Server("127.0.0.1", 0, None) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        page = Page(browser, server)
        page.errors()
        yield page
        browser.get("about:blank")
        server.shutdown()


def test_it_shows_the_cluster_and_follows_it(page, client, clock, start_engine):
    engine = start_engine("alpha")
    client.add_recurring("nightly", job(), cron="30 2 * * *")
    client.schedule(job(queue="mail"))
    page.open(client)
    page.see("#problems", "No live engine serves the queue mail.")
    page.see("#recurring", "30 2 * * *")
    page.see("#stages .due strong", "1")

    engine.scheduler.schedule_many([job(1)] * 4)
    clock.sleep(2)
    engine.find_work()
    while engine.run_job():
        pass
    engine.record()
    engine.stay_alive()

    page.see("#nodes tbody tr", "100%")
    page.see("#throughput figcaption", "2 jobs a second")
    page.see("#lateness figcaption", "at most 1 s")
    assert len(page.texts(".charts polyline")) == 4
    assert page.errors() == []


def test_jobs_are_paged_searched_and_stay_text(page, client, start_engine, fail_a_job):
    fail_a_job(MARKUP, key=MARKUP)
    start_engine(MARKUP)
    client.schedule_many(job(60 + n, key=f"key-{n}") for n in range(25))
    page.open(client)
    page.see("#jobs", "key-18")
    page.element("#next").click()
    page.see("#jobs", "key-24")
    assert len(page.texts("#jobs tbody tr")) == 6

    page.element("[name=text]").send_keys("valueerror")
    page.see("#jobs", f"ValueError: {MARKUP}")
    wait_until(lambda: len(page.texts("#jobs tbody tr")) == 1)
    page.element("#jobs a").click()
    page.see("#traceback", "Traceback (most recent call last)")
    for place in ("#traceback", "#arguments", "#job dd", "#nodes"):
        page.see(place, MARKUP)
    assert page.texts("main img, dialog img, b, #retry") == []
    assert page.errors() == []


def test_a_job_is_retried_and_then_cancelled(page, client, fail_a_job):
    stored = fail_a_job()
    page.open(client, f"#job={stored.id}", allow_actions=True)
    page.element("#retry").click()
    page.element("#cancel").click()
    page.see("#cancel", "Yes, cancel it")
    assert client.get(stored.id).state == "waiting"
    page.element("#cancel").click()
    page.see("#job-message", "The job is cancelled.")
    assert client.get(stored.id) is None


def test_it_asks_for_the_token_fits_a_phone_and_owns_up_to_an_outage(page, client, fail_a_job):
    fail_a_job("long " * 100, key="k" * 250)
    page.open(client, width=360, token="correct-horse-battery")
    page.element("#token").send_keys("wrong\n")
    page.see("#login-error", "That token is wrong.")
    page.element("#token").send_keys("correct-horse-battery\n")
    page.see("#jobs", "ValueError")
    assert page.browser.execute_script("return document.documentElement.scrollWidth") <= 360

    page.server.shutdown()
    page.server.server_close()
    page.see("#outage", "does not answer")


def test_it_shows_pauses_and_limits(page, client):
    stored = client.schedule(job(limit=Limit(MARKUP, concurrent=3, rate=9)))
    client.add_recurring("nightly", job(), every=60)
    client.pause_recurring("nightly")
    client.pause_queue("default")
    page.open(client, f"#job={stored.id}")
    page.see("#job-body", f"{MARKUP} (3 at once, 9 in any 1 s)")
    page.see("#job-body", "The queue default is paused")
    page.see("#queues", "paused")
    page.see("#recurring", "paused")
    assert page.errors() == []
