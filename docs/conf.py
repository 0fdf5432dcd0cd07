"""Sphinx configuration: `sphinx-build -W docs build/site`."""

from importlib.metadata import version as get_version

project = "Reticent"
release = get_version("reticent")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
default_role = "code"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
