from django.db import models


class Note(models.Model):
    text = models.CharField(max_length=200, unique=True)


def notes():
    return sorted(Note.objects.values_list("text", flat=True))
