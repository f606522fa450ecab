"""The rules of gathers and scatters.

`gather_scatter` settles the layouts, `strategy` chooses how remote rows are reached, and `kernel`
does it. `provenance` knows which indices have a route, and `static_indices` which of them are
constants. Once the plan is made, `streaming` joins steps into loops over chunks of entries.
"""
