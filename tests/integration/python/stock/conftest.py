from stock_support import delay_daemon, folder  # noqa: F401
