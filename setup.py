"""Lists the packages, which setup.cfg cannot do: one of them lives outside the source tree."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["mistral_sched", "mistral_sched.*"]),
        "mistral_sched.migrations",
        "mistral_sched.migrations.versions",
    ],
    package_dir={"mistral_sched": "mistral_sched", "mistral_sched.migrations": "migrations"},
)
