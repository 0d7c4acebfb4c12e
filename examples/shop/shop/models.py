from django.db import models


class Order(models.Model):
    email = models.EmailField()
    quantity = models.PositiveIntegerField()


class Payment(models.Model):
    """Nothing here stops a second one for an order. The task does."""

    order = models.ForeignKey(Order, models.CASCADE, related_name="payments")
