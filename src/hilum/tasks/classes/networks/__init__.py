"""The networks of the classes and grades recipes. Their attribute names are keys of stored weights."""
