"""Sockets, connections and the thread that speaks HTTP."""
