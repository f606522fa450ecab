"""The rules of calls, branches and loops, and of the markers that state a layout."""
