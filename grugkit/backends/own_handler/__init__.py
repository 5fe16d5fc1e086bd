"""A user's own `handler.py`, unmodified.

endpoint   loading it as Inference Endpoints does
tap        watching, and answering, the handler's calls of `generate`
state      putting back whatever a request changed
probing    learning the handler's forms, defaults and parameters
obstacles  why it may not run here
auditing   its faults, which `findings` looks for
wiring     how each setting is brought about
runner     its requests on the decode tree
backend    all of that as a back end
deployment its export, behind `wrapper`
"""
