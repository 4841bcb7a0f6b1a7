"""The way from a call to its launches, and the arguments and tables that ops share."""
