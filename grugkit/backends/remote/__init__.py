"""A model behind HTTP, and exports for such servers.

servers     the one table of how they differ
bodies      a prompt and a setting as a request, and a reply as text
client      sending, waiting and trying again
dialect     what a server shows of itself only in its replies
connection  one request to a server of some kind, and its reply as a record
recognition which model a server holds
backend     all of that as a back end
probing     whether a server really applies a parameter
deployment  the files that make a setting a server's default
"""
