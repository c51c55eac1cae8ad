"""The manual as a site: `sphinx-build -W docs build/site`."""

from ccl.version import VERSION

project = "ccl"
release = VERSION
html_theme = "furo"
html_show_copyright = False

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinxcontrib.programoutput",
]
myst_heading_anchors = 3
default_role = "code"
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True}
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # Overloads would bury the signatures.
# Or importing ccl.torch.npu would build the device, and load it.
autodoc_mock_imports = ["ccl.torch.device.extension", "ccl.torch.device.loading"]
