"""`hilum review`: a local web application for inspecting, correcting and outlining results."""
