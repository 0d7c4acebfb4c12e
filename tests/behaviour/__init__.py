"""What a user of either scheduler can rely on, checked through the public API, in one process.

Any store must pass `test_scheduling`, `test_queries`, `test_failures` and `test_lifecycle`. They,
`harness` and `jobs` need only a `url` fixture that names an empty store, and know no SQL.
"""
