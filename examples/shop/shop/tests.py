from datetime import timedelta
from unittest import mock

from django.core import mail
from django.test import TestCase

from mistral_sched.integrations.django.testing import advance, run_due
from shop.models import Payment


class OrderTests(TestCase):
    def order(self, quantity=1):
        return self.client.post("/orders/", {"email": "buyer@example.org", "quantity": quantity})

    def test_an_order_is_charged_and_gets_a_receipt(self):
        self.order()
        assert not Payment.objects.exists()
        assert run_due() == 2
        assert Payment.objects.count() == 1
        assert [message.subject for message in mail.outbox] == ["Your receipt"]

    def test_a_review_is_asked_for_after_three_days(self):
        self.order()
        run_due()
        advance(timedelta(days=2))
        assert run_due() == 0
        advance(timedelta(days=1))
        assert run_due() == 1
        assert mail.outbox[-1].subject == "How did we do?"

    def test_a_refused_order_is_not_charged(self):
        assert self.order(quantity=11).status_code == 400
        assert run_due() == 0

    def test_a_charge_outlasts_an_outage_at_the_bank(self):
        self.order()
        outage = mock.patch("shop.tasks.call_the_bank", side_effect=ConnectionError)
        with outage, self.assertLogs("mistral_sched", "WARNING"):
            run_due()
        assert not Payment.objects.exists()
        advance(60)
        run_due()
        assert Payment.objects.count() == 1
