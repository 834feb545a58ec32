"""What `make docs` needs besides the pages: the writers of the generated ones, and the site's hooks."""
