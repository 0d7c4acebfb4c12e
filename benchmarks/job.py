"""The job that every contender runs. It notes that it started, and when."""

import asyncio
import time

starts: list[tuple[int, float]] = []


def work(number: int, seconds: float, text: str = "") -> None:
    starts.append((number, time.time()))
    if seconds:
        time.sleep(seconds)


async def work_async(number: int, seconds: float, text: str = "") -> None:
    starts.append((number, time.time()))
    if seconds:
        await asyncio.sleep(seconds)
