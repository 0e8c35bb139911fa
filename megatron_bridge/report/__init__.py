"""The `report` command: builds an HTML page from the files in run folders. Internal."""
