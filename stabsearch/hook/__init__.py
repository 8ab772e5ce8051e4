"""What runs inside a user's own process, to keep a trial away from their files and trackers.

A script may use another Python, without stabsearch. So this package imports only the standard
library, by relative imports, and keeps to the syntax of Python 3.9.
"""
