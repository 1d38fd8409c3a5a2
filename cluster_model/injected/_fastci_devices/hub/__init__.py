"""This process's end of the hub: the connection, and where in the code a rank stands."""
