from django.core.exceptions import BadRequest
from django.forms import modelform_factory
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from shop.models import Order
from shop.tasks import charge

IN_STOCK = 10
OrderForm = modelform_factory(Order, fields=["email", "quantity"])


@csrf_exempt  # so that curl can try it
@require_POST
def place_order(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    order = form.save()
    charge.enqueue(order.id)
    if order.quantity > IN_STOCK:
        raise BadRequest("out of stock")  # the order and its task are rolled back together
    return JsonResponse({"order": order.id}, status=201)


def show_order(request, order_id):
    return JsonResponse({"payments": get_object_or_404(Order, id=order_id).payments.count()})
