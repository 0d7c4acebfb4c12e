"""The settings, at the path from which plug-ins import them."""

from mistral_sched.config.settings import Settings, load_settings

__all__ = ["Settings", "load_settings"]
