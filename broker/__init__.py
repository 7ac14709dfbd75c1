"""Redis and Celery: settings, the ledger and its Lua, and the local cluster. Private."""
