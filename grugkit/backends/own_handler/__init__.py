"""A user's own `handler.py`, unmodified.

endpoint     loading it as Inference Endpoints does
interceptor  watching, and answering, the handler's calls of `generate`
state        putting back whatever a request changed
probing      learning the handler's request formats, defaults and parameters
auditing     reporting its faults, which `findings` looks for
settings     making it use a setting
runner       running its requests on the decode tree
wrapper      the handler.py that an export puts in its place
backend      all of that as a back end
"""
