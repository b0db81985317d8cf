"""The processes of the local back end."""
