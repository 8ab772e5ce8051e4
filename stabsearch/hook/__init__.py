"""What runs inside a user's own process: it protects their files and trackers, and sets options.

A script may use another Python, without stabsearch. So this package imports only the standard
library, by relative imports, and keeps to the syntax of Python 3.9. It must not import `pathlib`,
which before Python 3.11 holds on to the functions that are wrapped here.
"""
