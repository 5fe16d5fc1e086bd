"""A model behind HTTP.

backend     what its two back ends have in common
server      the back end for a server with OpenAI's routes
endpoint    the back end for a handler behind a URL
servers     the one table of how servers differ
bodies      the request for a prompt and a setting, which a sweep sends and an export writes
listing     what a server tells of its models and its defaults
replies     a reply as a record, and a record as text
client      sending, waiting and trying again
probing     whether a server really applies a parameter
"""
