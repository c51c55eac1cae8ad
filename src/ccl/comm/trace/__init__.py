"""The recording of calls that `CCL_TRACE` asks for. Nothing here is imported without it."""
