"""A user's own `handler.py`, unmodified.

tap        watching, and answering, the handler's calls of `generate`
state      putting back whatever a request changed
forms      request bodies and reply fields
probing    learning the handler's forms, defaults and parameters
auditing   its faults
engine     its requests on the decode tree
model      `load_handler`
wrapping   its export, behind `wrapper`
"""
