"""Runs jobs when they are due.

A job's path is `Queue.arm`, `Queue.dispatch`, the queue's `Pool`, `Attempt.run` and the `Recorder`.
"""
