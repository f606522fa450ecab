"""Builds the manual as a site: ``sphinx-build -W docs build/site``."""

import jshard

project, release = "jshard", jshard.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = f"jshard {release}"
html_show_copyright = False
default_role = "code"
myst_heading_anchors = 3
# The notebooks are saved with their outputs, and .ci/notebooks runs them.
nb_execution_mode = "off"
autodoc_default_options = {"members": True, "imported-members": True}
autodoc_typehints = "none"
napoleon_use_ivar = True
