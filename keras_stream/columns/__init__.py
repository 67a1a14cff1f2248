"""The one model of data that has columns: types, labels, selection, and the source of rows."""
