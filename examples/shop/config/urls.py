from django.contrib import admin
from django.urls import include, path

from shop import views

urlpatterns = [
    path("admin/", admin.site.urls),
    path("jobs/", include("mistral_sched.integrations.django.urls")),
    path("orders/", views.place_order),
    path("orders/<int:order_id>/", views.show_order),
]
