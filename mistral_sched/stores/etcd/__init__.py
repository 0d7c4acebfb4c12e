"""The etcd store. `layout` says what is kept under which key."""
