"""Functions that scripts are given copies of. Only their source is read: nothing imports them.

A module named after a library has what differs for that library's arrays.
"""
