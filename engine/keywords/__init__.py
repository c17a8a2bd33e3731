"""The keywords that only Python can give: functions, classes, and those of another library."""
