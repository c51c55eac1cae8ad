from support.plugins import install, manuals_package, no_plugins_left_behind  # noqa: F401
