"""The options: their definitions, and how their values are found and checked."""

from mistral_sched.config.options import OPTIONS, list_opts, register_opts

__all__ = ["OPTIONS", "list_opts", "register_opts"]
