"""Tasks, and the formats that they come in. A new format is a file here, and a line in `find.py`."""
